"""How long tasks will take yet, from the pace of their trials so far."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from farm.driver.progress import TaskReport
from farm.records.types import TaskId


@dataclass
class _Pace:
    """Trials arrive in batches, so it is measured up to the last arrival, and a forecast counts down from there."""

    start: float
    first: int
    latest: float = 0.0
    gained: int = 0

    def observe(self, trials: int, now: float) -> None:
        if trials - self.first > self.gained:
            self.gained, self.latest = trials - self.first, now

    def seconds_for(self, trials: float, now: float) -> float | None:
        if not self.gained or trials == math.inf:
            return None
        return max(1, self.latest + trials * (self.latest - self.start) / self.gained - now)


class Forecast:
    def __init__(self) -> None:
        self._paces: dict[TaskId | str, _Pace] = {}  # of each task that has results, and of each class
        self._previous: float | None = None

    def seconds_left(self, tasks: Sequence[TaskReport], now: float) -> dict[TaskId, float]:
        """For each task that is searching; infinite where nothing can be said yet. Call it as the campaign goes.

        A task that is under way goes at its own pace. Any other waits for those before it, at the pace of its class.
        """
        classes = defaultdict(list)
        for task in tasks:
            classes[task.id.hardware].append(task)
        left = {}
        previous, self._previous = self._previous, now
        for hardware, members in classes.items():
            if previous is not None:  # it may have begun, and delivered, since then
                self._paces.setdefault(hardware, _Pace(previous, 0))
            shared, queued = self._pace(hardware, sum(task.measured for task in members), now), 0.0
            for task in (task for task in members if task.stage == "searching"):
                trials = max(0, task.most_trials - task.trials) if task.most_trials else math.inf
                queued += trials
                own = self._pace(task.id, task.measured, now).seconds_for(trials, now) if task.measured else None
                left[task.id] = min(own or shared.seconds_for(queued, now) or math.inf, max(0, task.seconds_left))
        return left

    def _pace(self, key: TaskId | str, trials: int, now: float) -> _Pace:
        pace = self._paces.setdefault(key, _Pace(now, trials))
        pace.observe(trials, now)
        return pace
