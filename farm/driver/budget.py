"""How many more trials a task gets, and which task gets them first."""

import math
import time

from farm.driver.trials import Ledger
from farm.tuners.entry import Budget

_CONVERGED_AFTER = 96  # trials without a gain, and at least half of all
_NEAR_ROOFLINE = 0.9
_OVERTIME_TRIALS = 16  # for a task that time has left with nothing to serve
_FIRST_TRIALS = 4
_FEWEST_ROUNDS, _ONE_ROUND = 4, 16
_FINAL_SECONDS = 3.0


class Clock:
    """A class's time in this run, which stands still while it has no device to use."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._last_tick = time.monotonic()

    def tick(self, has_devices: bool) -> None:
        now = time.monotonic()
        self.seconds += (now - self._last_tick) * has_devices
        self._last_tick = now


def most_trials(budget: Budget, default: int | None) -> int | None:
    return budget.trials or (None if budget.minutes else default)


def seconds_left(budget: Budget, clock: Clock, finals_per_slot: float) -> float:
    """For searching: the finals must fit into the minutes too."""
    if budget.minutes is None:
        return math.inf
    seconds = budget.minutes * 60
    return seconds - min(seconds / 4, _FINAL_SECONDS * finals_per_slot) - clock.seconds


def allowance(limit: int | None, ledger: Ledger, in_flight: int, seconds: float, roofline: float = 0) -> float:
    """Trials that may be handed out now."""
    spent = len(ledger.trials) + in_flight
    left = (limit or math.inf) - spent
    if seconds == math.inf:
        return left
    if ledger.untried_stock and spent < ledger.stock_size:
        return min(left, ledger.stock_size - spent)  # or the winner could be slower than what the user has
    if seconds <= 0:
        return 0 if ledger.best < math.inf or in_flight else min(left, _OVERTIME_TRIALS - spent, max(1, spent))
    if not ledger.trials:
        return min(left, _FIRST_TRIALS - spent)  # a few each, until every task's share of the time is known
    # A roofline is what the vendor's library reaches, which a kernel may beat, so it only shortens the patience.
    patience = _CONVERGED_AFTER / (4 if roofline >= _NEAR_ROOFLINE * ledger.best else 1)
    return 0 if ledger.since_gain >= max(patience, len(ledger.trials) / 2) else left


def most_in_flight(limit: int | None, ledger: Ledger) -> float:
    """A search learns nothing from trials that are under way, so its budget must last for several rounds."""
    if limit is None or (ledger.untried_stock and _ONE_ROUND < ledger.stock_size <= limit):
        return math.inf
    return max(_ONE_ROUND, limit // _FEWEST_ROUNDS)


def expected_gain(weight: float, ledger: Ledger, in_flight: int) -> float:
    """Of the next trial, for the campaign's total time: the task's share of it, fading while nothing improves."""
    return weight * ledger.best / (16 + ledger.since_gain + in_flight)


def more_generous(first: Budget, second: Budget) -> Budget:
    """For a task that two entries share."""
    return Budget(
        trials=max(filter(None, (first.trials, second.trials)), default=None),
        minutes=max(filter(None, (first.minutes, second.minutes)), default=None),
    )
