"""Describes a campaign's tasks for its progress display and its summary."""

import math
from collections.abc import Collection

from farm.driver.progress import TaskReport
from farm.driver.task_queue import TaskQueue
from farm.driver.task_run import TaskRun
from farm.records.labels import describe_workloads
from farm.records.types import slowdown_of


class TaskReports:
    """Makes a report of every task. `queues` is a live view of all the campaign's queues."""

    def __init__(self, queues: Collection[TaskQueue]) -> None:
        self._queues = queues
        self._labels: list[str] = []

    def now(self) -> list[TaskReport]:
        runs = [(queue, run) for queue in self._queues for run in queue.runs.values()]
        if len(runs) != len(self._labels):  # a long label keeps what tells it from the others
            self._labels = describe_workloads([run.task.workload for _, run in runs])
        models = {run.id[:2]: run for _, run in runs if run.is_model and run.gain}
        parts = {(key, model.id.hardware) for model in models.values() for key in model.task.after}
        # A task that waits for a model refines its winner, so its time is that model's too.
        parts |= {run.id[:2] for _, run in runs if any((key, run.id.hardware) in models for key in run.task.after)}
        return [
            _report(queue, run, label, is_part=run.id[:2] in parts)
            for (queue, run), label in zip(runs, self._labels, strict=True)
        ]


def _report(queue: TaskQueue, run: TaskRun, label: str, is_part: bool) -> TaskReport:
    winner = run.trials.winner() if run.stage == "done" else None
    rough_baseline = run.baseline if run.baseline < math.inf else None
    return TaskReport(
        id=run.id,
        label=label,
        stage=run.stage,
        reused=run.reused,
        outcomes=dict(run.outcomes),
        most_trials=run.most_trials,
        seconds_left=queue.seconds_left(run),
        microseconds=winner.microseconds if winner else run.trials.best,
        baseline_microseconds=winner.baseline_microseconds if winner else rough_baseline,
        error=run.error,
        slowdown=slowdown_of(winner.final) if winner else 1.0,
        weight=run.task.weight,
        role="model" if run.is_model else "part" if is_part else "kernel",
        gain=run.gain,
        search=run.search_end,
        busy_trials=run.busy_trials,
    )
