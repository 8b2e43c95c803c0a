"""Decides whether two series of runs differ by more than their noise, and when they have had enough rounds."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import stdtrit

from farm.canonical import Json

MIN_ROUNDS, MAX_ROUNDS = 4, 12

_LEAST_CHANGE = 1.01  # anything smaller may come from the layout of memory, and is never reported
# The chance that equal runs look like a gain. The rounds are examined up to five times, which makes it 1% at most.
_FALSE_GAIN_RATE = 0.0025
_TRIMMED = 0.2  # of the rounds, at each end
_HOPEFUL_ROUNDS = 6
_MOST_SECONDS = 600.0  # after which no more than MIN_ROUNDS are run
_SHORTEST, _WIDEST_MARGIN = 1e-9, math.log(1000)


@dataclass(frozen=True)
class Change:
    """Holds a time without and with the winners, and the interval in which the true speed-up lies."""

    stock: float
    farm: float
    low: float
    high: float

    @property
    def speedup(self) -> float:
        return self.stock / self.farm

    @property
    def is_gain(self) -> bool:
        return self.low > _LEAST_CHANGE

    @property
    def is_loss(self) -> bool:
        return self.high < 1 / _LEAST_CHANGE

    def as_json(self) -> Json:
        times = {"stock_seconds": self.stock, "farm_seconds": self.farm, "speedup": self.speedup}
        return times | {"speedup_low": self.low, "speedup_high": self.high, "significant": self.is_gain}


def estimate_change(stock: Sequence[float], farm: Sequence[float], among: int = 1) -> Change:
    """Compares the times of two or more rounds. The interval widens if this is one `among` many comparisons.

    Pairing by round cancels drift. The estimate is the trimmed mean of the rounds' log ratios, with Tukey and
    McLaughlin's interval, so that a run that something else disturbed neither makes a gain nor hides one.
    """
    pairs = [(math.log(max(a, _SHORTEST)), math.log(max(b, _SHORTEST))) for a, b in zip(stock, farm, strict=True)]
    pairs.sort(key=lambda pair: pair[0] - pair[1])
    cut = int(_TRIMMED * len(pairs))
    kept = pairs[cut : len(pairs) - cut]
    gains = [a - b for a, b in kept]
    winsorized = [gains[0]] * cut + gains + [gains[-1]] * cut
    error = math.sqrt(statistics.variance(winsorized) * (len(pairs) - 1) / (len(kept) * (len(kept) - 1)))
    margin = min(_WIDEST_MARGIN, error * float(stdtrit(len(kept) - 1, 1 - _FALSE_GAIN_RATE / among)))
    before, after = (statistics.fmean(side) for side in zip(*kept, strict=True))
    return Change(*map(math.exp, (before, after, before - after - margin, before - after + margin)))


def has_enough_rounds(stock: Sequence[float], farm: Sequence[float], seconds: float) -> bool:
    """Says whether to stop, after `seconds` of rounds. It goes on while the noise may hide a gain.

    It stops only after an even number, when each side has gone first equally often.
    """
    if len(stock) < MIN_ROUNDS or len(stock) % 2:
        return False
    change = estimate_change(stock, farm)
    is_hopeless = change.high < _LEAST_CHANGE or (len(stock) >= _HOPEFUL_ROUNDS and change.speedup < _LEAST_CHANGE)
    return change.is_gain or is_hopeless or len(stock) >= MAX_ROUNDS or seconds > _MOST_SECONDS
