"""Tests `farm revoke`, and the filters that it shares with `farm show`."""

import time

import pytest

from farm.canonical import digest
from tests.support.records import CPU, GPU, final, workload


@pytest.fixture
def revoke(command, monkeypatch):
    """Runs `farm revoke` without publishing to MLflow, which the tracking tests cover."""
    monkeypatch.setattr("farm.cli.changes._publish", lambda *_: None)
    return lambda *options: command("revoke", *options)


def shown(command, *options):
    """Returns the BLOCK of each winner that `farm show` lists."""
    return [row["candidate"]["BLOCK"] for row in command("show", "--json", *options).json]


def test_a_shared_task_is_selected_by_the_name_or_shape_of_any_of_its_entries(command, revoke, store):
    aliases = [{"name": "dense", "shape": {"m": 128}}, {"name": "q_proj", "shape": {"tokens": 128}}]
    store.add([final({1: 5.0, 2: 6.0}), final({3: 5.0}, "conv")], [workload(aliases=aliases), workload("conv")])
    there = ["--database", store.database.url.render_as_string(hide_password=False)]
    for options in (["--workload", "q_proj"], ["--workload", "q_*"], ["--shape", "tokens=128"]):
        assert [(row["workload"], row["aliases"]) for row in command("show", "--json", *options, *there).json] == [
            ("dense", ["q_proj"])
        ]
    assert "dense, q_proj" in command("show", *there).out
    assert revoke("--workload", "q_proj", *there).status == 0
    assert shown(command, *there) == [3, 2]


def test_one_operator_in_two_dtypes_is_told_apart(command, revoke, home_store):
    for dtype in ("float16", "float32"):
        operator = {"dtype": dtype, "bias": True, "activation": "relu"}
        both = {"name": "dense"}
        home_store.add(
            [final({1: 5.0, 2: 6.0}, dtype) | both], [workload(dtype, definition={"operator": operator}) | both]
        )
    ambiguous = revoke("--workload", "dense")
    for text in (command("show").out, ambiguous.err):
        assert "float16+bias+relu" in text and "float32+bias+relu" in text
    revoke("--workload", "dense", "--shape", "dtype=fp16")
    assert [shown(command, "--shape", f"dtype={dtype}") for dtype in ("torch.half", "float32")] == [[2], [1]]


def test_revoking_a_winner_serves_the_runner_up_on_that_class_alone(command, revoke, home_store):
    home_store.add([final({1: 5.0, 2: 6.0, 3: 7.0}, hardware=name) for name in (CPU, GPU)])
    ambiguous = revoke("--workload", "dense")
    assert ambiguous.status == 2 and GPU in ambiguous.err
    assert revoke("--workload", "dense", "--hardware", "cpu", "--dry-run").status == 0
    assert shown(command) == [1, 1]
    revoke("--workload", "dense", "--hardware", "cpu")
    assert shown(command) == [2, 1]
    revoke("--candidate", digest({"BLOCK": 2})[:8], "--everywhere")
    revoke("--workload", "dense", "--hardware", "cuda")
    assert shown(command) == [3, 3]


def test_revoking_a_node_spares_what_it_measures_later(command, revoke, home_store):
    home_store.add([final({1: 5.0}, node="bad", time=1e9), final({2: 5.0}, node="bad")])
    assert "1 of the records" in revoke("--node", "bad", "--since", "2010-01-01").out
    assert shown(command) == [1]
    home_store.add([later := final({3: 5.0}, node="bad")])
    assert shown(command) == [3]
    revoke("--record", later["id"])
    assert shown(command) == [1]


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--hardware cpu",
        "--node typo",
        "--node node-a --until 2001-01-01",
        "--node node-a --since yesterday",
        "--node node-a --workload dense",
        "--record typo",
        "--workload typo",
        "--workload dense --candidate 8",
    ],
)
def test_a_revocation_must_name_something(revoke, home_store, options):
    home_store.add([final({1: 5.0})])
    assert revoke(*options.split()).status == 2
    assert not home_store.records_of_kind("revocation")


def test_revoking_a_node_takes_the_records_that_its_clock_put_in_the_future(command, revoke, home_store):
    home_store.add([final({1: 5.0}), final({2: 4.0}, node="fast", time=time.time() + 3600)])
    assert shown(command) == [2]
    assert revoke("--node", "fast").status == 0
    assert shown(command) == [1]
    home_store.add([final({3: 4.0}, node="fast", time=time.time() + 60)])
    assert shown(command) == [3], "the repaired node's records count"
