from farm.canonical import digest
from farm.driver.trials import Ledger
from farm.records.history import History
from farm.tuners.protocol import Case, Task
from tests.support import records

TASK = Task(records.workload(), (Case("input", "reference", "check", {}),), stock=({"BLOCK": 9},))
HELD = {block: float(block) for block in (1, 2, 3, 4, 9)}


def trial(block, microseconds=None, **fields):
    return records.trial(block, microseconds, check=TASK.check, **fields)


def final(times, **fields):
    return records.final(times, stock=[9], check=TASK.check, **fields)


def ledger(*later):
    return Ledger(TASK, History([*(trial(block, float(block)) for block in range(1, 10)), *later]))


def invited(ledger):
    return {candidate["BLOCK"] for candidate in ledger.finalists()[0]}


def test_the_stock_and_the_incumbent_meet_the_fastest_trials():
    found = ledger(final({7: 7.0}))
    assert invited(found) == {1, 2, 3, 4, 7, 9}
    assert found.finalists()[1] == [digest({"BLOCK": 7}), digest({"BLOCK": 9})]


def test_a_final_is_held_again_only_for_a_new_rival_or_after_a_disturbance():
    assert not ledger(final(HELD), trial(10, 10.0)).needs_final()
    assert ledger(final(HELD), trial(10, 0.5)).needs_final()
    assert ledger(final(HELD, slowdown=3.0)).needs_final()


def test_the_winner_of_a_merged_final_is_a_rival():
    merged = ledger(final({8: 0.1}), final(HELD))
    assert merged.needs_final()
    assert 8 in invited(merged)


def test_trials_of_a_slow_spell_are_invited_without_displacing_the_fastest():
    flattered = [trial(block, 2.0, slowdown=9.0) for block in range(10, 20)]
    assert {0, 10} <= invited(ledger(*flattered, trial(0, 0.9, slowdown=1.5)))
