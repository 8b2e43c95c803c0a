"""Keeps a candidate that was revoked or found wrong from being pulled inside another task's candidate."""

from dataclasses import replace

from farm.canonical import digest
from farm.database.store import Store
from farm.database.task_results import TaskResult
from farm.records.labels import describe_task
from farm.records.types import Candidate, TaskId
from farm.tuners.protocol import Tuner


def without_revoked_parts(store: Store, tuner: Tuner, results: list[TaskResult], notes: list[str]) -> list[TaskResult]:
    """Drops each finalist that holds a copy of a candidate that may not be served, and each task that has no other."""
    unservable: dict[TaskId, set[str]] = {}

    def may_serve(task: TaskId, candidate: Candidate) -> bool:
        if task not in unservable:
            history = store.history(task)
            unservable[task] = history.unservable(history.deciding_final())
        return digest(candidate) not in unservable[task]

    kept = []
    for result in results:
        assert result.winner
        ranking = [
            finalist
            for finalist in result.winner.ranking
            if all(
                may_serve(result.task._replace(workload=key), part)
                for key, part in tuner.parts(finalist["candidate"]).items()
            )
        ]
        if ranking[:1] != result.winner.ranking[:1]:
            notes.append(f"left out the winner of {describe_task(result.record)}: it uses a revoked or wrong candidate")
        if ranking:
            kept.append(replace(result, winner=replace(result.winner, ranking=ranking)))
    return kept
