"""Tests drawing an entry's shapes from ranges."""

from pathlib import Path

import pytest

from farm import InputError
from farm.campaign import sampling
from farm.campaign.plan import plan_campaign

RANGES = {"m": {"from": 10, "to": 5000, "multiple_of": 16}, "n": {"from": 1, "to": 4096}, "k": [32, 64]}


def shapes(shapes=None, **sample):
    entry = {"op": "dense", "sample": {"count": 40, "ranges": RANGES} | sample} | ({"shapes": shapes} if shapes else {})
    return [item.request.shape for item in plan_campaign({"workloads": [entry]}).items]


def test_shapes_are_log_uniform_multiples_that_reach_both_ends():
    sizes = [shape["m"] for shape in shapes()]
    assert (len(sizes), min(sizes), max(sizes)) == (40, 16, 4992)
    assert all(size % 16 == 0 for size in sizes)
    assert 17 <= sum(size < (16 * 4992) ** 0.5 for size in sizes) <= 23
    assert {shape["k"] for shape in shapes()} == {32, 64}


def test_a_rerun_or_a_larger_count_draws_the_same_shapes():
    assert shapes(count=60, ranges=dict(reversed(RANGES.items())))[:40] == shapes() != shapes(seed=1)
    assert shapes()[2] == {"k": 64, "m": 1248, "n": 33}  # a change here would make every campaign measure anew


def test_listed_shapes_stay_and_constraints_hold():
    listed = {"m": 9999, "n": 9999, "k": 1}
    first, *drawn = shapes([listed], constraints="m * n <= 4096")
    assert first == listed and len(drawn) == 40 and all(shape["m"] * shape["n"] <= 4096 for shape in drawn)


def test_a_small_range_gives_each_shape_once():
    assert sorted(shape["m"] for shape in shapes(ranges={"m": {"from": 1, "to": 3}, "n": 4, "k": 4})) == [1, 2, 3]


def test_drawing_stops_once_every_shape_has_been_seen(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_DRAWN_VALUES", 10_000)
    assert len(shapes(count=10_000, ranges={"m": [1, 2, 2, 3], "n": 4, "k": 4}, constraints="m < 3")) == 2


def test_all_of_a_campaigns_samples_share_one_limit(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_DRAWN_VALUES", 100_000)
    entry = {"op": "dense", "sample": {"count": 40, "ranges": RANGES, "constraints": "m * n == 16"}}
    assert len(plan_campaign({"workloads": [entry]}).items) == 2
    with pytest.raises(InputError, match="at most 100,000 values in all"):
        plan_campaign({"workloads": [entry] * 5})


def test_long_values_are_not_multiplied_by_the_count():
    with pytest.raises(InputError, match="16 MiB of text"):
        shapes(count=10_000, ranges=RANGES | {"k": ["x" * 2_000_000]})


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"ranges": RANGES | {"m": {"from": 9, "to": 15, "multiple_of": 8}}}, "no multiple of 8 from 9 to 15"),
        ({"ranges": RANGES | {"m": {"from": 0, "to": 15}}}, "greater than 0"),
        ({"ranges": RANGES | {"m": {"from": 1, "to": 9, "step": 2}}}, "step: unknown key; the keys are from, to"),
        ({"count": 0}, "count"),
        ({"constraints": "q > 1"}, "sample.*q"),
        ({"constraints": "m < 0"}, "no shape"),
    ],
)
def test_bad_ranges_are_explained(sample, message):
    with pytest.raises(InputError, match=message):
        shapes(**sample)


def test_the_example_campaign_plans():
    assert len(plan_campaign(Path(__file__).parents[2] / "jobs" / "heuristics.yaml").items) == 24 + 32
