"""Tests how the driver keeps a task's trials."""

import pickle
import tracemalloc

from farm.canonical import digest
from farm.database.rows import record_row
from farm.driver.trials import TaskTrials
from farm.records.history import History
from farm.tuners.protocol import Case, Task
from tests.support import records

TASK = Task(records.workload(), (Case("input", "reference", "digest", {}),))


def trial(block, microseconds=None, **fields):
    return records.trial(block, microseconds, check=TASK.check, **fields)


def test_trials_are_kept_out_of_memory():
    ours = TaskTrials(TASK, History())
    tracemalloc.start()
    for block in range(1000):
        ours.add([trial(block, 2000.0 - block, padding=str(block) * 3000)])
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1 << 20
    assert [each["candidate"]["BLOCK"] for each in ours.spilled.values()] == list(range(1000))
    assert [each["BLOCK"] for each in ours.finalists()[0]] == [999, 998, 997, 996]


def test_a_later_trial_of_a_candidate_replaces_the_earlier_in_its_own_task_only():
    ours, other = (TaskTrials(TASK, History([trial(1, 5.0), trial(2, 6.0)])) for _ in range(2))
    assert ours.add([trial(1), records.trial(3, 1.0)]) == [digest({"BLOCK": 1})]  # 3 had another check
    assert (len(ours), ours.finalists()[0]) == (2, [{"BLOCK": 2}])
    ours.spilled.clear()
    assert other.finalists()[0] == [{"BLOCK": 1}, {"BLOCK": 2}]


def test_the_best_candidate_that_other_tools_can_read_is_a_finalist():
    templates = [trial(n, 1.0 + n) | {"candidate": {"template": "product", "rows": n}} for n in range(6)]
    finalists, _ = TaskTrials(TASK, History([*templates, trial(7, 90.0), trial(8, 80.0)])).finalists()
    assert finalists == [*(each["candidate"] for each in templates[:4]), {"BLOCK": 8}]


def test_trials_that_are_sent_unparsed_arrive_as_trials():
    ours, trials = TaskTrials(TASK, History()), [trial(1, 5.0), trial(2)]
    keys = ours.add(trials, map(record_row, trials))
    assert keys == [digest(each["candidate"]) for each in trials]
    assert pickle.loads(pickle.dumps(ours.spilled.for_sending())) == trials
    assert pickle.loads(pickle.dumps(ours.spilled.for_sending(keys[1:]))) == trials[1:]


def test_small_gains_add_up():
    ours = TaskTrials(TASK, History(trial(block, 100 * 0.998**block) for block in range(200)))
    assert ours.since_gain < 6
