"""Tests that a task which several entries share is stored under each one's name."""

import time

from farm.database.recorder import Recorder
from farm.driver.budget import ClassClock
from farm.driver.shared_state import SharedState
from farm.driver.task_queue import TaskQueue
from farm.driver.task_run import TaskRun
from farm.hardware.classes import INTERPRETER
from farm.records.types import TaskId, names_of
from farm.tuners.entry import Budget
from farm.tuners.protocol import Case, Task


def start_as(store, *names):
    """Starts one task that entries of these names share, and returns the names that are then stored for it."""
    case = Case(inputs="i", check="reference", digest="d", spec={}, weight=1)
    workload = {"key": "k" * 64, "tuner": "toy", "shape": {}, "family": "f", "definition": {}}
    first, *others = (
        TaskRun(TaskId("k" * 64, "interpreter", "t"), Task(workload | {"name": name}, (case,)), Budget())
        for name in names
    )
    for other in others:
        first.join(other)
    with Recorder(store, store.start_run("c", {})) as recorder:
        shared = SharedState(None, store, recorder)
        TaskQueue("toy", INTERPRETER, {}, ClassClock(time.monotonic), shared).start(first)
        shared.save()
    return {each["name"] for each in names_of(store.workloads(["k" * 64])["k" * 64])}


def test_a_workload_keeps_the_names_of_all_entries_of_all_campaigns(store):
    assert start_as(store, "q_proj", "k_proj") == {"q_proj", "k_proj"}
    assert start_as(store, "q", "v") == {"q_proj", "k_proj", "q", "v"}
