"""Decides which of several timed kernels is the fastest, allowing for noise."""

import math
import statistics
from collections.abc import Mapping, Sequence

from farm.measure.interleaved import Timings

_MIN_ROUNDS, _USUAL_ROUNDS, _USUAL_SECONDS = 5, 15, 2.0
_EXTRA_ROUNDS_FACTOR = 4
_MIN_GAIN = 0.01  # a smaller gain never replaces an incumbent
# The chance that one ranking of equal kernels replaces the incumbent. Short finals and extra rounds raise it to
# about 3% of finals.
_FALSE_WIN_RATE = 0.01
_MAD_TO_ERROR_OF_MEDIAN = 1.4826 * 1.2533  # for normal noise; still to be divided by the root of the sample count
_HALF_SPEED = 1.5  # a sample that takes this many times a kernel's best was not at full speed
_SWITCHING_SHARE = 0.15  # of a kernel's samples. Fewer are outliers, which a median ignores.
_CLEAR_RATIO = 1.03
_ROUGH_RATIO, _ROUGH_MICROSECONDS = 1.05, 50


def is_clearly_faster(microseconds: float, than: float, rough: bool = False) -> bool:
    """Compares two times whose noise is unknown, by a fixed margin.

    `rough` times are those of single calls by the wall clock, and need a wider margin.
    """
    if rough:
        return microseconds * _ROUGH_RATIO + _ROUGH_MICROSECONDS < than
    return microseconds * _CLEAR_RATIO < than


def beats(challenger: Sequence[float], incumbent: Sequence[float], challengers: int = 1) -> bool:
    """Says whether the challenger is faster than the incumbent by more than the noise.

    The margin grows with the number of `challengers`, since noise gives each of them a chance to look fast.
    Samples are paired by round, which cancels a drifting clock speed.
    """
    gains = [math.log(max(old, 1e-9) / max(new, 1e-9)) for new, old in zip(challenger, incumbent, strict=True)]
    return statistics.median(gains) > max(_MIN_GAIN, noise_margin(gains, challengers))


def noise_margin(values: Sequence[float], chances: int = 1) -> float:
    """Returns how far noise may move the median of these values, if it has so many `chances` to. It is 0 for none."""
    if not values:
        return 0.0
    median = statistics.median(values)
    spread = statistics.median(abs(each - median) for each in values)
    z_score = statistics.NormalDist().inv_cdf(1 - _FALSE_WIN_RATE / chances)
    # This moves it toward Student's t, since a few samples may also look steady by chance.
    z_score += (z_score**3 + z_score) / (2 * len(values))
    return z_score * _MAD_TO_ERROR_OF_MEDIAN * spread / math.sqrt(len(values))


def rank(samples: Mapping[str, Sequence[float]], incumbents: Sequence[str]) -> list[str]:
    """Returns the keys with the winner first, and the others from fastest to slowest.

    The winner is the first of `incumbents` that no kernel beats. If all are beaten, it is the fastest of the kernels
    that beat the most incumbents.
    """
    order = sorted(samples, key=lambda key: statistics.median(samples[key]))
    challengers = max(1, len(order) - 1)
    beaten_by = {
        incumbent: {key for key in order if beats(samples[key], samples[incumbent], challengers)}
        for incumbent in incumbents
        if incumbent in samples
    }
    unbeaten = [incumbent for incumbent, faster in beaten_by.items() if not faster]
    by_incumbents_beaten = sorted(order, key=lambda key: -sum(key in faster for faster in beaten_by.values()))
    winner = unbeaten[:1] or by_incumbents_beaten[:1]
    return [*winner, *(key for key in order if key not in winner)]


def at_full_speed(samples: Mapping[str, list[float]]) -> dict[str, list[float]]:
    """Drops the samples that were taken at half speed, if the device has been switching between two speeds.

    A neighbour on a core's other thread does that to AMX, within milliseconds, so that pairing by round cannot cancel
    it. Two speeds count as the device's only if most kernels show them. All keep equally many samples.
    """
    fast = _fast_samples(samples)
    kept = min(map(len, fast.values()), default=0)
    if kept < _MIN_ROUNDS or not _has_two_speeds(samples):
        return dict(samples)
    return {key: times[:kept] for key, times in fast.items()}


def _fast_samples(samples: Mapping[str, list[float]]) -> dict[str, list[float]]:
    limits = {key: _HALF_SPEED * min(times) for key, times in samples.items()}
    return {key: [time for time in times if time <= limits[key]] for key, times in samples.items()}


def _has_two_speeds(samples: Mapping[str, list[float]]) -> bool:
    shares = (1 - len(fast) / len(samples[key]) for key, fast in _fast_samples(samples).items())
    return sum(share >= _SWITCHING_SHARE for share in shares) > max(1, len(samples) / 2)


def is_final_over(timings: Timings, finalists: Sequence[str], incumbents: Sequence[str]) -> bool:
    """Says whether a final has had enough rounds.

    If a challenger leads by less than the noise, or too few samples were at full speed, the final runs more rounds, up
    to four times as many.
    """
    if timings.rounds < _MIN_ROUNDS:
        return False
    samples = at_full_speed(timings.samples)
    usable = {key: samples[key] for key in finalists}
    at_hand = min(map(len, _fast_samples(timings.samples).values()))
    lacks_samples = _has_two_speeds(timings.samples) and at_hand < _USUAL_ROUNDS
    factor = _EXTRA_ROUNDS_FACTOR if lacks_samples or is_undecided(usable, incumbents) else 1
    return timings.rounds >= _USUAL_ROUNDS * factor or timings.seconds > _USUAL_SECONDS * factor


def is_undecided(samples: Mapping[str, Sequence[float]], incumbents: Sequence[str]) -> bool:
    """Says whether another kernel's median leads the winner's by a gain that would matter, but is within the noise."""
    medians = {key: statistics.median(times) for key, times in samples.items()}
    return medians[rank(samples, incumbents)[0]] > min(medians.values()) * (1 + _MIN_GAIN)
