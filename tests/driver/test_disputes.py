"""Tests that a task whose stock candidates are found to disagree loses its earlier winners, until a new final."""

import pytest

from farm.database.merge import merge, read_store
from farm.database.store import open_store
from farm.tuners.registry import tuners
from farm.worker.runner import DisputedTaskError, TaskError
from tests.support.plugin.toy_tuner import TUNER
from tests.support.simulated_node import cpu_node
from tests.support.simulation import Simulation
from tests.support.toys import toy


@pytest.fixture
def new_store(tmp_path, monkeypatch):
    monkeypatch.setitem(tuners(), "toy", TUNER)
    return lambda name: open_store(str(tmp_path / name), create=True)


def tune(store, reference, error=None, name="dense"):
    node = cpu_node("a")
    node.fail("measure", error, times=100)
    Simulation(store, {"workloads": [toy(name, count=4, fastest=2, reference=reference)]}, [node]).run()


def won(store):
    return [each.record["name"] for each in store.winners() if each.winner]


@pytest.mark.parametrize("later_reference", ["old", "corrected"])
def test_a_disagreement_withdraws_the_tasks_winner_until_a_later_final(new_store, later_reference):
    store = new_store("farm.db")
    tune(store, "old")
    tune(store, "old", name="other")
    tune(store, "new", TaskError("the node is broken"))
    assert won(store) == ["dense", "other"]
    tune(store, "new", DisputedTaskError("two answers"))
    assert won(store) == ["other"]
    tune(store, later_reference)
    assert won(store) == ["dense", "other"]


def test_a_merge_brings_in_no_winner_that_did_not_know_of_the_disagreement(new_store):
    ours, theirs = new_store("ours.db"), new_store("theirs.db")
    tune(ours, "new", DisputedTaskError("two answers"))
    tune(theirs, "old")
    merge(ours, read_store(theirs), pytest.fail)
    assert won(ours) == []
