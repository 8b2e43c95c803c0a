"""Tests that reported gains are weighted by time, count no time twice, and credit no noise."""

import random

import pytest

from farm.measure.gains import Gain, WeightedGain, gain_of, totals
from farm.records.history import History
from tests.support.records import CPU, GPU, final


def timing(microseconds, **fields):
    return {"microseconds": microseconds, "samples": [microseconds] * 3} | fields


def gain(record, is_model=False):
    found = gain_of(History([record]).winner(), is_model)
    return found.speedup, found.tuning


def task(microseconds, speedup, tuning=1.0, weight=1, role="kernel", hardware=CPU):
    return WeightedGain(hardware, role, Gain(microseconds, speedup, tuning, "eager", False), weight)


def test_tunings_gain_is_over_the_best_stock_finalist():
    assert gain(final({1: 40.0, 2: 50.0, 3: 80.0}, stock=[2, 3])) == (2.5, 1.25)
    assert gain(final({2: 50.0, 1: 60.0}, stock=[2])) == (2, 1)
    assert gain(final({1: 40.0}, baseline=None)) == (None, None)


def test_a_models_stock_candidate_is_not_its_untuned_form():
    assert gain(final({1: 50.0}, stock=[1]), is_model=True) == (2, None)  # as earlier releases stored it
    assert gain(final({1: 50.0}, stock=[1], untuned=timing(60.0)), is_model=True) == (2, 1.2)
    assert gain(final({1: 50.0, 2: 55.0}, stock=[2], baseline=timing(55.0, name="stock")), is_model=True) == (1.1, 1.1)


def test_noise_is_neither_a_gain_nor_a_loss():
    chance = random.Random(0)

    def speedup(baseline):
        ours, theirs = ([time * chance.lognormvariate(0, 0.1) for _ in range(15)] for time in (100, baseline))
        record = final({1: sorted(ours)[7]}, baseline=timing(sorted(theirs)[7], name="eager", samples=theirs))
        record["finalists"][0]["samples"] = ours
        return gain(record)[0]

    assert sum(speedup(100) != 1 for _ in range(200)) <= 10
    assert all(speedup(200) > 1.7 and speedup(50) < 0.6 for _ in range(20))
    assert gain(final({1: 100.0}, baseline=timing(102.0, name="eager", samples=[])))[0] == 1


def test_a_tiny_kernels_large_gain_hardly_counts():
    (total,) = totals([task(1000, 1.1), task(1, 30, tuning=3, weight=10), task(5, None)])
    assert (total.kernels, total.speedup, total.tuning) == (2, pytest.approx(1400 / 1010), pytest.approx(1030 / 1010))


def test_a_model_stands_for_its_parts_and_each_class_has_its_own_total():
    tasks = [task(500, 1.3, 1.04, role="model"), task(2, 9, role="part"), task(9, 1, hardware=GPU)]
    assert [total.describe() for total in totals(tasks)] == [
        f"On {CPU}, 1 whole model: 1.30x as fast as eager. Untuned, farm gives 1.25x; tuning adds 1.04x.",
        f"On {GPU}, 1 kernel: no measurable gain over eager.",
    ]
    assert "not measured" in totals([task(500, 1.3, None, role="model"), task(2, 9)])[0].describe()
