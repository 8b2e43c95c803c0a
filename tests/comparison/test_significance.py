"""The statistics of a comparison, on seeded timings from machines that misbehave in the usual ways."""

import math
import random

import pytest

from farm.comparison.significance import MAX_ROUNDS, MIN_ROUNDS, estimate_change, has_enough_rounds

# Each gives the log of a run's slowdown, from the run's number and the one before's. Even numbers go first in a round.
MACHINES = {
    "quiet": lambda rng, number, last: rng.gauss(0, 0.005),
    "noisy": lambda rng, number, last: rng.gauss(0, 0.1),
    "heating up": lambda rng, number, last: 0.03 * number + rng.gauss(0, 0.01),
    "warming its caches": lambda rng, number, last: 0.3 * 0.6**number + rng.gauss(0, 0.01),
    "wandering": lambda rng, number, last: last + rng.gauss(0, 0.05),
    "outliers": lambda rng, number, last: rng.gauss(0, 0.02) + (rng.random() < 0.1) * rng.uniform(0.3, 1.5),
    "two speeds": lambda rng, number, last: rng.gauss(0, 0.005) + 0.2 * (rng.random() < 0.5),
    "the second run is faster": lambda rng, number, last: rng.gauss(0, 0.01) - 0.08 * (number % 2),
    "a neighbour arrives": lambda rng, number, last: rng.gauss(0, 0.02) + 0.5 * (number > 4),
}


def simulate(machine, speedup, seed):
    """Runs rounds in the order, and for as long, as a comparison does. Returns the change and the rounds."""
    rng, stock, farm, last = random.Random(seed), [], [], 0.0
    order = [(stock, 1.0), (farm, 1 / speedup)]
    while not has_enough_rounds(stock, farm, seconds=0):
        for side, seconds in order:
            last = MACHINES[machine](rng, len(stock) + len(farm), last)
            side.append(seconds * math.exp(last))
        order.reverse()
    return estimate_change(stock, farm), len(stock)


@pytest.mark.parametrize("machine", MACHINES)
def test_noise_is_called_a_gain_in_far_fewer_than_one_of_twenty_comparisons(machine):
    assert sum(simulate(machine, 1.0, seed)[0].is_gain for seed in range(400)) <= 6


@pytest.mark.parametrize(
    ("machine", "speedup"),
    [("quiet", 1.03), ("noisy", 1.4), ("heating up", 1.1), ("outliers", 1.5), ("the second run is faster", 1.2)],
)
def test_a_real_gain_is_found_and_lies_in_its_interval(machine, speedup):
    changes = [simulate(machine, speedup, seed)[0] for seed in range(100)]
    assert sum(change.is_gain for change in changes) >= 85
    assert sum(change.low < speedup < change.high for change in changes) >= 95


def test_one_disturbed_run_does_not_move_the_estimate():
    change = estimate_change([2.0, 2.01, 1.99, 2.0, 2.02, 1.98], [1.0, 1.0, 9.0, 1.01, 1.0, 0.99])
    assert change.speedup == pytest.approx(2, rel=0.01) and change.is_gain
    assert (change.stock, change.farm) == pytest.approx((2, 1), rel=0.01)


def test_a_change_below_one_percent_is_none_however_steady():
    for farm in (0.995, 1.005):
        change = estimate_change([1.0] * 8, [farm] * 8)
        assert not change.is_gain and not change.is_loss
    assert estimate_change([1.0] * 8, [1.1] * 8).is_loss


def test_many_kernels_widen_each_ones_interval():
    times = [1.10, 1.12, 1.08, 1.11], [1.0] * 4
    assert estimate_change(*times).is_gain and not estimate_change(*times, among=50).is_gain


def test_rounds_go_on_only_while_noise_may_hide_a_gain():
    assert simulate("quiet", 1.5, 0)[1] == MIN_ROUNDS
    assert {simulate("noisy", 1.05, seed)[1] for seed in range(40)} >= {6, MAX_ROUNDS}
    undecided = [1.3, 1.0, 1.2, 0.9], [1.0] * 4
    assert not has_enough_rounds(*undecided, seconds=60) and has_enough_rounds(*undecided, seconds=3600)
