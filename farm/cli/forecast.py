"""Estimates how long tasks still need, from the pace of their trials so far."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from farm.driver.progress import TaskReport
from farm.records.types import TaskId


@dataclass
class _Pace:
    """Tracks how fast trials arrive for one task or one class.

    They arrive in batches, so the pace is measured up to the last arrival, and a forecast counts down from there.
    """

    start: float
    trials_at_start: int
    last_arrival: float = 0.0
    new_trials: int = 0

    def observe(self, trials: int, now: float) -> None:
        if trials - self.trials_at_start > self.new_trials:
            self.new_trials, self.last_arrival = trials - self.trials_at_start, now

    def seconds_for(self, trials: float, now: float) -> float | None:
        """Returns how long this many more trials will take, or None if none has arrived yet or there is no limit."""
        if not self.new_trials or trials == math.inf:
            return None
        return max(1, self.last_arrival + trials * (self.last_arrival - self.start) / self.new_trials - now)


class Forecast:
    """Estimates the time left for each task of a running campaign. It learns their paces from repeated calls."""

    def __init__(self) -> None:
        self._paces: dict[TaskId | str, _Pace] = {}  # of each task that has results, and of each class
        self._previous_call: float | None = None

    def seconds_left(self, tasks: Sequence[TaskReport], now: float) -> dict[TaskId, float]:
        """Returns the seconds left for each task that is searching, which are infinite where nothing is known yet.

        A task that is under way goes at its own pace. Any other waits for those before it, at the pace of its class. No
        forecast exceeds the task's time limit.
        """
        classes = defaultdict(list)
        for task in tasks:
            classes[task.id.hardware].append(task)
        left = {}
        previous, self._previous_call = self._previous_call, now
        for hardware, class_tasks in classes.items():
            if previous is not None:  # a class that is new may have begun, and delivered, since the previous call
                self._paces.setdefault(hardware, _Pace(previous, 0))
            shared = self._pace(hardware, sum(task.measured for task in class_tasks), now)
            queued = 0.0
            for task in (task for task in class_tasks if task.stage == "searching"):
                trials = max(0, task.most_trials - task.trials) if task.most_trials else math.inf
                queued += trials
                own = self._pace(task.id, task.measured, now).seconds_for(trials, now) if task.measured else None
                left[task.id] = min(own or shared.seconds_for(queued, now) or math.inf, max(0, task.seconds_left))
        return left

    def _pace(self, key: TaskId | str, trials: int, now: float) -> _Pace:
        """Returns the pace of a task or a class, brought up to date with its count of trials."""
        pace = self._paces.setdefault(key, _Pace(now, trials))
        pace.observe(trials, now)
        return pace
