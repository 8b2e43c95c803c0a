"""Ranking the finalists of one interleaved timing."""

import math
import statistics
from collections.abc import Mapping, Sequence

_LEAST_GAIN = 0.01
_MAD_TO_ERROR_OF_MEDIAN = 1.4826 * 1.2533  # for normal noise, times the root of the number of samples


def beats(challenger: Sequence[float], holder: Sequence[float]) -> bool:
    """Whether the gain exceeds the noise. Samples are paired by round, which cancels a drifting clock speed."""
    gains = [math.log(max(old, 1e-9) / max(new, 1e-9)) for new, old in zip(challenger, holder, strict=True)]
    gain = statistics.median(gains)
    spread = statistics.median(abs(each - gain) for each in gains)
    return gain > max(_LEAST_GAIN, 2 * _MAD_TO_ERROR_OF_MEDIAN * spread / math.sqrt(len(gains)))


def rank(samples: Mapping[str, Sequence[float]], holders: Sequence[str]) -> list[str]:
    """Fastest first, except that the first of `holders` that nobody beats keeps its place."""
    order = sorted(samples, key=lambda key: statistics.median(samples[key]))
    for holder in holders:
        if holder in samples and not any(beats(samples[key], samples[holder]) for key in order):
            return [holder, *(key for key in order if key != holder)]
    return order


def is_undecided(samples: Mapping[str, Sequence[float]], holders: Sequence[str]) -> bool:
    """Whether a holder keeps its place only because the noise hides a gain that would matter."""
    medians = {key: statistics.median(times) for key, times in samples.items()}
    return medians[rank(samples, holders)[0]] > min(medians.values()) * (1 + 2 * _LEAST_GAIN)
