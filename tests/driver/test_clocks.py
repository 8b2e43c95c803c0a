"""Tests that campaigns under different references give a right winner, whatever their hosts' clocks say."""

import pytest

from farm.database.merge import merge, read_store
from farm.database.store import open_store
from farm.records.history import History
from farm.tuners.registry import tuners
from tests.support.plugin.toy_tuner import TUNER
from tests.support.simulated_node import cpu_node
from tests.support.simulation import Simulation
from tests.support.toys import toy

LENIENT = toy("dense", count=4, fastest=2)
STRICT = toy("dense", count=4, fastest=2, reference="strict", faults={2: "wrong"})


@pytest.fixture
def new_store(tmp_path, monkeypatch):
    monkeypatch.setitem(tuners(), "toy", TUNER)
    return lambda name: open_store(str(tmp_path / name), create=True)


def tune(store, entry):
    return Simulation(store, {"workloads": [entry]}, [cpu_node("a")]).run()


def winner(store):
    (result,) = store.winners()
    assert result.winner == store.history(result.task).winner()
    return result.winner.candidate["n"]


def copy(source, target, change):
    records = list(map(change, source.records()))
    target.add(records, source.workloads({each["workload"] for each in records}).values())


@pytest.mark.parametrize("merged_first", [False, True])
@pytest.mark.parametrize("offset", [-3600, 3600])
def test_a_merge_never_brings_back_a_winner_that_was_found_wrong(new_store, offset, merged_first):
    laptop, skewed, shared = map(new_store, ["laptop.db", "skewed.db", "shared.db"])
    tune(laptop, LENIENT)
    copy(laptop, skewed, lambda record: record | {"time": record["time"] + offset})
    assert winner(skewed) == 2
    if merged_first:
        merge(shared, read_store(skewed), pytest.fail)
    tune(shared, STRICT)
    expected = winner(shared)
    merge(shared, read_store(skewed), pytest.fail)
    merge(skewed, read_store(shared), pytest.fail)
    assert winner(shared) == winner(skewed) == expected != 2


def test_a_corrected_reference_clears_a_candidate_that_a_fast_clock_found_wrong(new_store):
    laptop, shared = map(new_store, ["laptop.db", "shared.db"])
    tune(laptop, STRICT)
    copy(laptop, shared, lambda record: record | {"time": record["time"] + 3600})
    tune(shared, LENIENT)
    assert winner(shared) == 2
    assert History(shared.records()).unservable(shared.winners()[0].record) == set()


def test_a_final_that_names_nothing_as_overruled_is_held_once_more_with_no_new_trial(new_store):
    ours, released = map(new_store, ["ours.db", "released.db"])
    tune(ours, STRICT)
    tune(ours, LENIENT)
    copy(ours, released, lambda record: {name: value for name, value in record.items() if name != "overrules"})
    assert winner(released) != 2
    for _ in range(2):
        run = tune(released, LENIENT)
        assert (winner(released), run.measured, len(run.records("final"))) == (2, 0, 3)
