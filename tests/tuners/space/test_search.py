"""Tests the config search on made-up timing functions."""

import math

import pytest

from farm.tuners.space import Group, Search, Space

POWERS = [1, 2, 4, 8, 16, 32, 64, 128]
KNOBS = {"a": POWERS, "b": POWERS, "c": POWERS, "order": ["row", "col", None], "flag": [False, True]}
SMALL = {"a": POWERS, "flag": [False, True], "order": ["row", None]}


def convex_time(config, a=16):
    """Returns a time that is least, at 1, for exactly one of the 3,072 configs of KNOBS."""
    distance = sum(math.log2(config[name] / best) ** 2 for name, best in (("a", a), ("b", 4), ("c", 32)))
    return 1 + 0.1 * distance + 0.3 * (config["order"] != "col") + 0.2 * config["flag"]


def run(search, measure, evaluations, batch=8):
    """Runs the search for about `evaluations` configs, and returns them with their times."""
    history = []
    while len(history) < evaluations and (configs := search.propose(batch)):
        for config in configs:
            history.append((config, measure(config)))
            search.observe(*history[-1])
    return history


def group(context, measure):
    return Group(context, [(config, measure(config)) for config in Space(KNOBS).listing()])


@pytest.mark.parametrize("budget", [None, 8, 32])
@pytest.mark.parametrize("measure", [lambda config: config["a"], lambda config: 5.0, lambda config: None])
def test_every_config_is_proposed_once_and_then_the_space_ends(budget, measure):
    space = Space(SMALL)
    history = run(Search(space, budget=budget), measure, 100, batch=7)
    assert sorted(repr(config) for config, _ in history) == sorted(map(repr, space.listing()))


def test_a_space_larger_than_what_is_scored_at_once_is_exhausted_too():
    search = Search(Space(KNOBS))
    for config in Space(KNOBS).listing()[40:]:
        search.observe(config, convex_time(config))
    assert len(run(search, convex_time, 100, batch=16)) == 40


def test_first_comes_first_even_from_outside_the_space():
    first = [{"a": 3, "odd": "x"}, {"a": 4, "flag": True, "order": None}]
    history = run(Search(Space(SMALL), first=first * 2), lambda config: config["a"], 100)
    assert [config for config, _ in history[:2]] == first
    assert len(history) == 33


def test_an_empty_space_ends_at_once():
    assert Search(Space(SMALL, constraints=["a < 0"])).propose(8) == []


def test_configs_may_differ_only_in_which_knobs_they_have():
    configs = [{f"knob{index}": 1} for index in range(20)]
    assert len(run(Search(Space(configs=configs)), lambda config: 1.0, 100, batch=4)) == 20


def test_pending_configs_are_not_proposed_again():
    search = Search(Space(SMALL))
    done = run(search, lambda config: config["a"], 16)
    batches = [search.propose(4) for _ in range(4)]
    assert len({repr(config) for config, _ in done} | {repr(config) for batch in batches for config in batch}) == 32
    assert search.propose(4) == []


def test_a_seed_decides_the_search_and_a_history_resumes_it():
    history = run(Search(Space(KNOBS), seed=3), convex_time, 32)
    resumed = Search(Space(KNOBS), seed=3)
    for config, microseconds in reversed(history[:24]):
        resumed.observe(config, microseconds)
    assert run(resumed, convex_time, 8) == history[24:]
    assert run(Search(Space(KNOBS), seed=4), convex_time, 8) != history[:8]


def test_the_model_finds_one_config_in_thousands():
    search = Search(Space(KNOBS), budget=64)
    run(search, convex_time, 64)
    assert search.best == ({"a": 16, "b": 4, "c": 32, "order": "col", "flag": False}, 1)


def test_the_model_closes_in_on_one_config_in_millions():
    space = Space(KNOBS | dict.fromkeys("defg", POWERS), constraints=["a * b <= 512"])
    search = Search(space)
    history = run(search, lambda config: convex_time(config) + 0.1 * abs(math.log2(config["d"] / 8)), 128, batch=16)
    assert all(space.members([config]) for config, _ in history)
    assert search.best[1] < 1.11  # one config in 1,500 is this good


def test_failures_are_learnt_and_the_best_lies_next_to_them():
    def measure(config):
        return None if config["a"] * config["b"] > 64 else convex_time(config)

    search = Search(Space(KNOBS))
    history = run(search, measure, 80)
    assert sum(microseconds is None for _, microseconds in history[16:]) < 64 / 3  # 56% of the space fails
    assert search.best[1] == 1


def test_a_warm_start_follows_the_nearest_shapes_whatever_their_scale():
    related = [group({"size": 1000 * a}, lambda config, a=a: a**3 * convex_time(config, a)) for a in (1, 2, 32, 64)]
    for a in (2, 64):
        search = Search(Space(KNOBS), context={"size": 900 * a}, related=related)
        run(search, lambda config, a=a: convex_time(config, a), 8)
        assert search.best[1] < 1.11


def test_a_misleading_warm_start_is_overcome():
    elsewhere = group({"class": "old"}, lambda config: None if config["a"] > 8 else convex_time(config, a=1))
    search = Search(Space(KNOBS), context={"class": "new"}, related=[elsewhere])
    run(search, lambda config: convex_time(config, a=64), 96)
    assert search.best[1] < 1.11


def test_related_groups_may_be_empty_failed_or_have_other_knobs():
    related = [
        Group({}, []),
        Group({"size": 1}, [({"a": 1}, None)]),
        Group({"size": 0, "class": "x"}, [({"a": 3, "gone": "y"}, 2.0), ({"a": "auto"}, 1.0), ({"a": 8}, math.nan)]),
    ]
    space = Space(KNOBS)
    history = run(Search(space, context={"length": 5}, related=related), convex_time, 16)
    assert len(space.members(config for config, _ in history)) == 16


@pytest.mark.parametrize("microseconds", [0, -1, math.nan, math.inf])
def test_an_impossible_time_is_refused(microseconds):
    with pytest.raises(ValueError, match="positive and finite"):
        Search(Space(SMALL)).observe({"a": 1}, microseconds)


def test_a_warm_search_goes_on_when_everything_fails():
    search = Search(Space(SMALL), related=[Group({}, [({"a": 4, "flag": True, "order": None}, 1.0)])])
    assert len(run(search, lambda config: None, 100)) == 32
    assert search.best is None
