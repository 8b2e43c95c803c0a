"""Decides which of several timed kernels is the fastest, allowing for noise."""

import math
import statistics
from collections.abc import Mapping, Sequence

from farm.measure.interleaved import Timings

_FEWEST_ROUNDS, _USUAL_ROUNDS, _USUAL_SECONDS = 5, 15, 2.0
_EXTRA_ROUNDS_FACTOR = 4
_LEAST_GAIN = 0.01
_CHANCE_UPSETS = 0.01  # of each ranking of equals; short finals and extra rounds make it about 3% of finals
_MAD_TO_ERROR_OF_MEDIAN = 1.4826 * 1.2533  # for normal noise, times the root of the number of samples
_CLEAR_RATIO = 1.03
_ROUGH_RATIO, _ROUGH_MICROSECONDS = 1.05, 50


def is_clearly_faster(microseconds: float, than: float, rough: bool = False) -> bool:
    """Compares two times whose noise is unknown, by a fixed margin.

    `rough` times are those of single calls by the wall clock, and need a wider margin.
    """
    return microseconds * _ROUGH_RATIO + _ROUGH_MICROSECONDS < than if rough else microseconds * _CLEAR_RATIO < than


def beats(challenger: Sequence[float], holder: Sequence[float], challengers: int = 1) -> bool:
    """Whether the gain exceeds the noise, which gives each of several `challengers` a chance to look fast.

    Samples are paired by round, which cancels a drifting clock speed.
    """
    gains = [math.log(max(old, 1e-9) / max(new, 1e-9)) for new, old in zip(challenger, holder, strict=True)]
    gain = statistics.median(gains)
    spread = statistics.median(abs(each - gain) for each in gains)
    errors = statistics.NormalDist().inv_cdf(1 - _CHANCE_UPSETS / challengers)
    errors += (errors**3 + errors) / (2 * len(gains))  # toward Student's t: few samples may also look steady by chance
    return gain > max(_LEAST_GAIN, errors * _MAD_TO_ERROR_OF_MEDIAN * spread / math.sqrt(len(gains)))


def rank(samples: Mapping[str, Sequence[float]], holders: Sequence[str]) -> list[str]:
    """Fastest first, after the winner: the first of `holders` that nobody beats, or else whoever beats the most."""
    order = sorted(samples, key=lambda key: statistics.median(samples[key]))
    challengers = max(1, len(order) - 1)
    beaten_by = {
        holder: {key for key in order if beats(samples[key], samples[holder], challengers)}
        for holder in holders
        if holder in samples
    }
    unbeaten = [holder for holder, victors in beaten_by.items() if not victors]
    winner = unbeaten[:1] or sorted(order, key=lambda key: -sum(key in victors for victors in beaten_by.values()))[:1]
    return [*winner, *(key for key in order if key not in winner)]


def is_final_over(timings: Timings, finalists: Sequence[str], holders: Sequence[str]) -> bool:
    """Says whether a final has had enough rounds.

    If a challenger leads by less than the noise, the final runs more rounds, up to four times as many.
    """
    if timings.rounds < _FEWEST_ROUNDS:
        return False
    factor = _EXTRA_ROUNDS_FACTOR if is_undecided({key: timings.samples[key] for key in finalists}, holders) else 1
    return timings.rounds >= _USUAL_ROUNDS * factor or timings.seconds > _USUAL_SECONDS * factor


def is_undecided(samples: Mapping[str, Sequence[float]], holders: Sequence[str]) -> bool:
    """Whether a holder keeps its place only because the noise hides a gain that would matter."""
    medians = {key: statistics.median(times) for key, times in samples.items()}
    return medians[rank(samples, holders)[0]] > min(medians.values()) * (1 + _LEAST_GAIN)
