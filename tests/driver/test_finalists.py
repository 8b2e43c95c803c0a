"""Tests who takes part in a final, and when one is held again."""

from farm.canonical import digest
from farm.driver.trials import TaskTrials
from farm.records.history import History
from farm.tuners.protocol import Case, Task
from tests.support import records

TASK = Task(records.workload(), (Case("input", "reference", "check", {}),), stock=({"BLOCK": 9},))
FIRST_FINAL = {block: float(block) for block in (1, 2, 3, 4, 9)}


def trial(block, microseconds=None, **fields):
    return records.trial(block, microseconds, check=TASK.check, **fields)


def final(times, **fields):
    return records.final(times, stock=[9], check=TASK.check, **fields)


def nine_trials_and(*later):
    """Returns trials in which block n takes n microseconds, and block 9 is the stock, followed by `later`."""
    return TaskTrials(TASK, History([*(trial(block, float(block)) for block in range(1, 10)), *later]))


def finalists(trials):
    return {candidate["BLOCK"] for candidate in trials.finalists()[0]}


def test_the_stock_and_the_incumbent_join_the_fastest_trials_in_the_final():
    found = nine_trials_and(final({7: 7.0}))
    assert finalists(found) == {1, 2, 3, 4, 7, 9}
    assert found.finalists()[1] == [digest({"BLOCK": 7}), digest({"BLOCK": 9})]


def test_a_final_is_held_again_only_for_a_new_finalist_or_after_a_disturbance():
    assert not nine_trials_and(final(FIRST_FINAL), trial(10, 10.0)).needs_final()
    assert nine_trials_and(final(FIRST_FINAL), trial(10, 0.5)).needs_final()
    assert nine_trials_and(final(FIRST_FINAL, slowdown=3.0)).needs_final()


def test_the_winner_of_a_merged_final_is_a_finalist():
    merged = nine_trials_and(final({8: 0.1}), final(FIRST_FINAL))
    assert merged.needs_final()
    assert 8 in finalists(merged)


def test_trials_on_a_disturbed_device_are_finalists_without_displacing_the_fastest():
    disturbed = [trial(block, 2.0, slowdown=9.0) for block in range(10, 20)]
    assert {0, 10} <= finalists(nine_trials_and(*disturbed, trial(0, 0.9, slowdown=1.5)))
