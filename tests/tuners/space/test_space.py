"""Tests listing, sampling and pruning a space."""

import itertools
import random

import pytest

from farm.tuners.space import Space

POWERS = [1, 2, 4, 8, 16, 32, 64, 128]
HUGE = dict.fromkeys("abcdefghij", POWERS)


def test_listing_is_the_filtered_product():
    knobs = {"mode": ["x", None], "m": POWERS, "n": POWERS, "scale": [0.5, 1.5]}
    space = Space(knobs, constraints=["m * n <= 64", "n <= N"], context={"N": 8})
    product = [dict(zip(knobs, values, strict=True)) for values in itertools.product(*knobs.values())]
    expected = [config for config in product if config["m"] * config["n"] <= 64 and config["n"] <= 8]
    assert space.size == len(product)
    assert sorted(space.listing(), key=repr) == sorted(expected, key=repr)
    assert space.members(product) == expected


def test_listed_configs_join_the_product_once_and_obey_constraints():
    listed = [{"m": 1}, {"m": 96}, {"m": 512}, {"m": 1, "extra": 1}, {"m": 1, "extra": 9}]
    space = Space({"m": [1, 2, 2]}, listed, constraints=["m < 100", "extra < 5"])
    assert space.size == 6
    assert space.listing() == [{"m": 1}, {"m": 96}, {"m": 1, "extra": 1}, {"m": 2}]


def test_a_knob_hides_a_context_value_of_its_name():
    assert Space({"m": [1, 2]}, constraints=["m > 1"], context={"m": 5}).listing() == [{"m": 2}]


def test_prune_sees_a_listable_space_whole_and_cannot_add_to_it():
    def prune(configs):
        return [*sorted(configs, key=lambda config: config["m"])[-2:], {"m": 3}]

    assert Space({"m": POWERS}, prune=prune).listing() == [{"m": 64}, {"m": 128}]


def test_a_billion_configs_are_sampled_under_tight_constraints():
    space = Space(HUGE, [{"a": 3}], constraints=["a == b", "b == c", "c == d", "d == e", "i * j == 64"])
    assert space.size == 8**10 + 1
    assert space.listing() is None
    sample = space.sample(100, random.Random(0))
    assert len({repr(config) for config in sample}) == 100
    sample.remove({"a": 3})
    assert all(len({config[name] for name in "abcde"}) == 1 and config["i"] * config["j"] == 64 for config in sample)
    assert {config["a"] for config in sample} == set(POWERS)


def test_a_huge_product_that_constraints_make_small_is_listed():
    space = Space(HUGE, constraints=[f"{left} == {right}" for left, right in itertools.pairwise(HUGE)])
    assert space.listing() == [dict.fromkeys(HUGE, power) for power in POWERS]


def test_a_prune_that_never_returns_nothing_still_rules_configs_out():
    space = Space(HUGE, prune=lambda configs: [config for config in configs if config["a"] < 8] or configs[:1])
    assert space.members([dict.fromkeys(HUGE, 4)])
    assert not space.members([dict.fromkeys(HUGE, 8)])
    assert {config["a"] for config in space.sample(100, random.Random(0))} == {1, 2, 4}


def test_a_sample_of_a_long_list_is_not_its_start():
    sample = Space(configs=[{"m": m} for m in range(1000)]).sample(100, random.Random(0))
    assert 30 < sum(config["m"] >= 500 for config in sample) < 70


def test_an_unsatisfiable_huge_space_gives_up():
    space = Space(HUGE, constraints=["+".join(HUGE) + " < 0"])
    assert space.sample(10, random.Random(0)) == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"knobs": {"m": []}}, "knob m: expected a list"),
        ({"knobs": {"m": 64}}, "knob m: expected a list"),
        ({"knobs": {"m": "64"}}, "knob m: expected a list"),
        ({"knobs": {"m": [float("nan")]}}, "knob m: nan is not"),
        ({"configs": [{"m": [1, 2]}]}, r"knob m: \[1, 2\] is not"),
        ({"knobs": {"m": [1]}, "constraints": ["m < K"]}, "unknown name K"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        Space(**arguments)
