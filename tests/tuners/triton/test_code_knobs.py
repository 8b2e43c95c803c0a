"""Tests `code`: which changes of a kernel's code are tried, in what order, and that they are right when served."""

from dataclasses import replace

import pytest

from farm.hardware.classes import INTERPRETER
from farm.tuners.protocol import Knowledge, Site
from farm.tuners.triton.tuner import TUNER
from tests.support.triton.worker import HERE, worker

ORDERS = ["1 2 -0", "1 0 2", "2 0 1"]


def task_of(function, **shape):
    (task,) = worker().discover(f"fixed.py:{function}", shapes=[shape], code=True, space={"num_warps": [4]})
    return task


def test_each_change_gives_the_same_result():
    (tuned,) = worker().tune("fixed.py:run_prefix_sums", code=True, space={"num_warps": [4]}, trials=4)
    assert tuned.task.spaces[0]["code"] == {"loops.stages": [3, 2], "loops.unroll": [2], "grid.order": ORDERS}
    assert len(tuned.trials) == 4 and not tuned.errors()


@pytest.mark.parametrize(
    ("function", "shape", "keys"),
    [
        ("run_scale", {}, set()),
        ("run_accumulate", {"kernel": "accumulate"}, {"loops.unroll", "grid.order"}),  # other indices may repeat
        ("run_accumulate", {"kernel": "accumulate_under_lock"}, {"loops.unroll"}),
        ("run_paged", {"mode": "pages"}, {"loops.stages", "loops.unroll"}),
    ],
)
def test_only_changes_that_apply_and_are_safe_are_tried(function, shape, keys):
    assert task_of(function, **shape).spaces[0].get("code", {}).keys() == keys


@pytest.mark.parametrize(
    ("kernel", "order", "grid"), [("prefix_sums", "1 2 -0", (1, 2, 3)), ("tuned_prefix_sums", "2 0 1", (2, 3, 1))]
)
def test_a_winner_is_served_with_its_code_and_its_grid(tmp_path, kernel, order, grid):
    task = task_of("run_prefix_sums", kernel=kernel)
    winners = worker().pull(tmp_path / "w", [(task, task.stock[0] | {"grid.order": order, "loops.stages": 3})])
    served = worker().serve(
        winners, "fixed.py:last_launch", "run_prefix_sums", {"kernel": kernel, "rows": 1, "n": 3}, None
    )
    assert served == ((True, None, grid), [])


def searched(time_of, batch, seeds=(), has_clusters=False):
    """Returns the candidates in the order in which a search of warps and code proposes them."""
    task = task_of("run_prefix_sums")
    space = task.spaces[0] | {"knobs": {"num_warps": [2, 4, 8], "num_stages": [3]}}
    space["code"] = space["code"] | {"maxnreg": [168, 128]}
    if has_clusters:
        task = replace(task, stock=(task.stock[0] | {"num_ctas": 1},))
        space["knobs"]["num_ctas"], space["code"]["num_ctas"] = [1], [2]
    searcher = TUNER.searcher(replace(task, spaces=(space,)), Knowledge(seeds=[*seeds]), Site(INTERPRETER, HERE, HERE))
    tried = []
    while (proposed := searcher.propose(batch)) is not None:
        assert proposed
        searcher.observe([{"candidate": each, "microseconds": time_of(each)} for each in proposed])
        tried += proposed
    return tried


def time_of(candidate):
    if "loops.unroll" in candidate:
        return None
    gains = {("num_warps", 8): 1.05, ("maxnreg", 128): 1.2, ("grid.order", "1 2 -0"): 1.1, ("loops.stages", 3): 1.01}
    time = 100.0
    for item in candidate.items():
        time /= gains.get(item, 1)
    return time


@pytest.mark.parametrize("batch", [1, 64])
def test_changes_that_gain_are_combined_and_the_others_dropped(batch):
    tried = searched(time_of, batch)
    assert {"num_warps": 8, "num_stages": 3, "maxnreg": 128, "grid.order": "1 2 -0"} in tried
    assert len(tried) < 30 and all(tried.count(each) == 1 for each in tried)
    assert not [each for each in tried if (each["num_warps"], each.get("maxnreg")) == (8, 168)]


@pytest.mark.parametrize("gain", [1.3, 0.7])
def test_a_cluster_is_kept_only_where_it_gains(gain):
    tried = searched(lambda each: (time := time_of(each)) and time / gain ** (each["num_ctas"] - 1), 1, (), True)
    best = {"num_warps": 8, "num_stages": 3, "maxnreg": 128, "grid.order": "1 2 -0", "num_ctas": 1 + (gain > 1)}
    assert best in tried and all(tried.count(each) == 1 for each in tried)
    assert gain > 1 or sum(each["num_ctas"] == 2 for each in tried) <= 2


def test_an_earlier_winner_with_a_cluster_is_a_seed():
    seed = {"num_warps": 2, "num_stages": 3, "num_ctas": 2}
    assert searched(time_of, 1, [seed], has_clusters=True)[1] == seed


def test_an_earlier_winner_that_changes_the_code_is_a_seed():
    seed, foreign = ({"num_warps": 2, "num_stages": 3, "grid.order": order} for order in ("2 0 1", "-2 1 0"))
    tried = searched(time_of, 1, [foreign, seed])
    assert tried[1] == seed and foreign not in tried


def test_a_change_of_the_code_is_worded_for_its_author():
    task = task_of("run_prefix_sums")
    winner = task.stock[0] | {"maxnreg": 128, "loops.stages": 3, "grid.order": "1 2 -0"}
    assert TUNER.source_change(task.workload, winner, task.stock[0]).split("; ") == [
        "launch prefix_sums with maxnreg=128",
        "write the innermost loops of prefix_sums as tl.range(..., num_stages=3)",
        "put the axes of the grid of prefix_sums, and its program ids, in the order 1, 2, 0 reversed",
    ]
