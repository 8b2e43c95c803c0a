from farm.database.recorder import Recorder
from farm.driver.budget import Clock
from farm.driver.task_queue import Commons, Queue
from farm.driver.task_run import TaskRun
from farm.hardware.classes import INTERPRETER
from farm.records.types import TaskId, names_of
from farm.tuners.entry import Budget
from farm.tuners.protocol import Case, Task


def begin_as(store, *names):
    case = Case(inputs="i", check="reference", digest="d", spec={}, weight=1)
    workload = {"key": "k" * 64, "tuner": "toy", "shape": {}, "family": "f", "definition": {}}
    first, *others = (
        TaskRun(TaskId("k" * 64, "interpreter", "t"), Task(workload | {"name": name}, (case,)), Budget())
        for name in names
    )
    for other in others:
        first.join(other)
    with Recorder(store, store.start_run("c", {})) as recorder:
        commons = Commons(None, store, recorder)
        Queue("toy", INTERPRETER, {}, Clock(), commons).begin(first)
        commons.save()
    return {each["name"] for each in names_of(store.workloads(["k" * 64])["k" * 64])}


def test_a_workload_keeps_the_names_of_all_entries_of_all_campaigns(store):
    assert begin_as(store, "q_proj", "k_proj") == {"q_proj", "k_proj"}
    assert begin_as(store, "q", "v") == {"q_proj", "k_proj", "q", "v"}
