"""Tests the order in which interleaved kernels are timed."""

from farm.measure.interleaved import time_interleaved


def test_each_round_samples_every_timer_and_starts_with_another():
    calls = []
    timers = {name: lambda name=name: calls.append(name) or len(calls) for name in "abc"}
    timings = time_interleaved(timers, until=lambda so_far: so_far.rounds == 3)
    assert "".join(calls) == "abcbcacab"
    assert timings.samples == {"a": [1, 6, 8], "b": [2, 4, 9], "c": [3, 5, 7]}
