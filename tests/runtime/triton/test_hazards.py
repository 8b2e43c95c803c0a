"""Tests that a tile keeps its value where one launch's integers, or an unused load, would hide a fault from a check."""

import pytest
import torch

from tests.support.triton.worker import worker


def searched(function, **shape):
    (task,) = worker().discover(f"hidden_faults.py:{function}", shapes=[shape], constants="auto")
    return {name: each["values"] for name, each in task.spaces[0].get("constants", {}).items()}


@pytest.mark.parametrize(
    ("function", "shape", "values"),
    [
        ("run_padded_groups", {}, [1, 2, 4, 8]),
        ("run_window", {}, [1, 2, 4, 8]),
        ("run_pages", {"mode": "each"}, [1, 2, 4, 8, 16, 32, 64]),
        ("run_pages", {"mode": "once"}, [1, 2, 4, 8]),
        ("run_pages", {"mode": "promised"}, [1, 2, 4, 8]),
        ("run_warm_up", {}, None),
        ("run_padding", {}, None),
        ("run_packed", {}, None),
        ("run_rows", {"mode": "counted"}, [1, 2, 4, 8, 16]),
        ("run_rows", {"mode": "interleaved"}, [1, 2, 4, 8]),
        ("run_rows", {"mode": "persistent"}, None),
        ("run_scatter", {}, None),
        ("run_sort", {}, None),
        ("run_drop_small", {}, None),
        ("run_from_padded", {"n": 20}, [1, 2, 4, 8]),
        ("run_from_padded", {"n": 30}, [1, 2, 4, 8, 16, 32]),
        ("run_blocks", {"is_ragged": False}, [1, 2, 4, 8]),
        ("run_blocks", {"is_ragged": True}, [1, 2, 4, 8, 16]),
    ],
)
def test_a_value_that_a_check_could_not_vouch_for_is_not_searched(function, shape, values):
    assert searched(function, **shape).get("BLOCK") == values


def test_sound_tiles_are_tuned_and_are_right_on_other_lengths(tmp_path):
    assert searched("run_causal") == {"BLOCK_M": [2, 4, 8, 16, 32], "BLOCK_N": [2, 4, 8, 16, 32]}
    space = {"BLOCK_M": [32], "BLOCK_N": [8], "num_warps": [4]}
    (tuned,) = worker().tune("hidden_faults.py:run_causal", constants=["BLOCK_M", "BLOCK_N"], space=space)
    candidate, outcome, _ = tuned.trials[-1]
    assert (candidate["grid[0]"], outcome) == ("1/BLOCK_M", "ok")
    winners = worker().pull(tmp_path / "w", [(tuned.task, candidate)])
    served, misses = worker().serve(winners, "hidden_faults.py:run_causal", "cpu", (37,))
    assert torch.allclose(served, worker().run("hidden_faults.py:run_causal", "cpu", (37,)), atol=1e-5) and not misses


def test_a_named_value_needs_lengths_that_put_it_to_the_test():
    entry = {"constants": ["BLOCK_N"], "space": {"BLOCK_N": [8], "num_warps": [4]}}
    outcomes = [
        worker().tune("hidden_faults.py:run_causal", shapes=[{"integers": [length]}], **entry)[0].trials[-1][1:]
        for length in (5, 40)
    ]
    assert "too short to fill two tiles" in outcomes[0][1] and outcomes[1][0] == "ok"


@pytest.mark.parametrize(("n", "is_passed_over"), [(16, False), (20, True)])
def test_the_rules_hold_for_a_launch_that_is_first_seen_while_serving(tmp_path, n, is_passed_over):
    (task,) = worker().discover("hidden_faults.py:run_from_padded", shapes=[{"n": 32}], constants="auto")
    winners = worker().pull(tmp_path / "w", [(task, task.stock[0] | {"BLOCK": 16, "grid[0]": "n/BLOCK"})])
    _, misses = worker().serve(winners, "hidden_faults.py:run_from_padded", "cpu", n)
    assert ["a load with no mask" in miss for miss in misses] == [True] * is_passed_over


@pytest.mark.parametrize(
    ("function", "shape", "knob", "values"),
    [
        ("run_listed_groups", {}, "BLOCK", [2, 4, 8]),
        ("run_listed_countdown", {}, "BLOCK", [4, 8]),
        ("run_listed_pages", {"mode": "each"}, "BLOCK", [2, 4, 8, 16]),
        ("run_listed_pages", {"mode": "once"}, "BLOCK", [2, 4, 8]),
        ("run_listed_rows", {"follows": True}, "BLOCK", [2, 4, 8]),  # its lengths do not fill two tiles of 16
        ("run_listed_rows", {"follows": False}, "BLOCK", [4, 8]),
        ("run_listed_causal", {}, "BLOCK_N", [4, 8, 16, 32]),
    ],
)
def test_an_autotuners_tiles_are_widened_by_the_same_rules(function, shape, knob, values):
    (task,) = worker().discover(f"hidden_faults.py:{function}", shapes=[shape], space="auto")
    assert task.spaces[0]["knobs"][knob] == values


def test_a_widened_tile_that_suits_only_the_tuned_offsets_neither_wins_nor_is_served(tmp_path):
    function = "hidden_faults.py:run_listed_groups"
    (tuned,) = worker().tune(function, space={"BLOCK": [16]})
    ((candidate, error),) = tuned.errors()
    assert candidate["BLOCK"] == 16 and "no mask to stop it at a length" in error
    winners = worker().pull(tmp_path / "w", [(tuned.task, candidate)], released=True)
    (_, served), _ = worker().serve(winners, "hidden_faults.py:run_listed_groups_twice", "cpu")
    torch.testing.assert_close(served, worker().run("hidden_faults.py:run_padded_groups", "cpu", (0, 8, 64)))


def test_listed_tiles_in_a_new_pair_need_lengths_that_put_them_to_the_test():
    space = [{"BLOCK_M": 8, "BLOCK_N": 16}, {"BLOCK_M": 8, "BLOCK_N": 8, "num_warps": 8}]
    (tuned,) = worker().tune("hidden_faults.py:run_listed_causal", shapes=[{"integers": [5]}], space=space)
    assert {(x["BLOCK_M"], x["BLOCK_N"], "too short" in error) for x, error in tuned.errors()} == {(8, 16, True)}
