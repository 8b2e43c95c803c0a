"""Tests that a final's winner changes for a real gain, and seldom for noise."""

import random
from dataclasses import replace
from functools import partial
from statistics import median

import pytest

from farm.measure.interleaved import time_interleaved
from farm.measure.ranking import at_full_speed, is_final_over, is_undecided, rank


def timings(noise, **means):
    """Returns 15 rounds of samples around each mean, under a clock speed that drifts from round to round."""
    generator = random.Random(0)
    drift = [generator.uniform(1, 1.5) for _ in range(15)]
    return {name: [mean * each * generator.gauss(1, noise) for each in drift] for name, mean in means.items()}


def test_a_challenger_within_the_noise_does_not_win():
    assert rank(timings(0.1, old=100, new=97), incumbents=["old"])[0] == "old"
    assert rank(timings(0, old=100, new=99.5), incumbents=["old"]) == ["old", "new"]


def test_a_clear_gain_wins_even_while_the_clock_speed_drifts():
    assert rank(timings(0.005, old=100, new=97, worse=120), incumbents=["old"]) == ["new", "old", "worse"]


def test_the_stock_replaces_a_beaten_incumbent_unless_it_is_beaten_too():
    assert rank(timings(0, old=110, stock=100, new=99.5), incumbents=["old", "stock"]) == ["stock", "new", "old"]


def test_more_rounds_are_wanted_only_where_noise_hides_a_gain():
    assert is_undecided({"old": [100, 60, 140, 100, 100], "new": [85, 140, 60, 150, 70]}, incumbents=["old"])
    assert not is_undecided(timings(0, old=100, new=99.5), incumbents=["old"])
    assert not is_undecided(timings(0, old=100, new=80), incumbents=["old"])


def winners_with_extra_rounds(finals, **means):
    """Yields the winners of simulated finals that stop by the real rule, with no time limit."""
    generator = random.Random(0)
    for _ in range(finals):
        samples = {key: [mean * generator.lognormvariate(0, 0.017) for _ in range(60)] for key, mean in means.items()}
        timers = {key: iter(times).__next__ for key, times in samples.items()}
        timings = time_interleaved(timers, lambda so_far: is_final_over(replace(so_far, seconds=0), means, ["old"]))
        yield rank(timings.samples, incumbents=["old"])[0]


def test_a_small_true_gain_is_seldom_lost_to_an_early_stop():
    winners = list(winners_with_extra_rounds(200, old=100, new=97.8, second=100, third=100, fourth=100))
    assert winners.count("new") > 160


def test_extra_rounds_seldom_let_an_equal_challenger_win():
    winners = list(winners_with_extra_rounds(500, old=100, first=100, second=100, third=100, fourth=100))
    assert winners.count("old") > 475


def test_equal_challengers_seldom_win_however_many_there_are():
    generator = random.Random(0)

    def challenger_wins():
        samples = {str(key): [generator.lognormvariate(0, 0.1) for _ in range(30)] for key in range(9)}
        return rank(samples, incumbents=["0"])[0] != "0"

    assert sum(challenger_wins() for _ in range(500)) < 25


def test_the_winner_is_one_that_beat_the_incumbent():
    samples = {"old": [100] * 5, "steady": [95] * 5, "lucky": [40, 160, 90, 170, 50]}
    assert rank(samples, incumbents=["old"]) == ["steady", "lucky", "old"]


def final_at_two_speeds(seed, chance, **means):
    """Returns the samples of a final on a device that, before each sample, switches to or from half speed by chance."""
    generator, slowdown = random.Random(seed), [1]

    def sample(mean):
        slowdown[0] = 3 - slowdown[0] if generator.random() < chance else slowdown[0]
        return mean * slowdown[0] * generator.gauss(1, 0.02)

    timers = {name: partial(sample, mean) for name, mean in means.items()}
    over = partial(is_final_over, finalists=list(means), incumbents=["old"])
    return at_full_speed(time_interleaved(timers, over).samples)


@pytest.mark.parametrize("chance", [0.5, 0.2, 0.02])
def test_a_device_that_switches_to_half_speed_changes_no_winner_and_no_gain(chance):
    for seed in range(20):
        samples = final_at_two_speeds(seed, chance, old=100, best=90, near=95, worse=120)
        assert rank(samples, ["old"])[0] == "best"
        assert median(samples["old"]) / median(samples["best"]) == pytest.approx(100 / 90, rel=0.05)
    equal = [rank(final_at_two_speeds(seed, chance, old=100, a=100, b=100), ["old"])[0] for seed in range(50)]
    assert equal.count("old") >= 45


def test_a_kernel_that_is_fast_only_now_and_then_keeps_its_slow_samples():
    samples = timings(0.01, old=100, other=110) | {"uneven": [60, 130, 130] * 5}
    assert at_full_speed(samples) == samples
