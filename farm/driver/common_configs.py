"""Chooses the candidates for an entry's `common`, which are measured on every shape of a kernel.

Each shape is searched first, and shortlists its fastest candidates. The common ones are then chosen from all the
shortlists of the kernel's family.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice

from farm.canonical import digest
from farm.driver.task_run import Shortlist, TaskRun
from farm.records.types import Candidate, Trial

_UNKNOWN_LOSS = math.log(1.5)  # the log slowdown assumed of a candidate that is not on a shape's shortlist


def shortlist(trials: Iterable[Trial], searched: int | None, length: int) -> Shortlist:
    """Returns the `length` fastest of the first `searched` trials.

    Later trials are those of common candidates. They are left out so that a rerun chooses the same.
    """
    times = [(each["microseconds"], each["candidate"]) for each in islice(trials, searched) if each["outcome"] == "ok"]
    best = sorted((time or math.inf, digest(candidate), candidate) for time, candidate in times)[:length]
    return {key: (math.log(time / best[0][0]), candidate) for time, key, candidate in best}


def due(runs: Mapping[str, TaskRun], active: Collection[TaskRun]) -> Iterator[tuple[TaskRun, list[Candidate]]]:
    """Yields each task that can measure its family's common candidates now, with those candidates."""
    if not (waiting := [run for run in active if run.shortlist is not None and run.pending_common is None]):
        return
    families = defaultdict(list)
    for run in runs.values():
        if run.common:
            families[run.task.workload["family"]].append(run)
    # Other shapes may be waiting for these to end, through `Task.after`. These must then go on without them.
    is_stalled = len(waiting) == len(active) and not any(_will_start(run, runs) for run in runs.values())
    for family in dict.fromkeys(run.task.workload["family"] for run in waiting):
        members = families[family]
        if is_stalled or all(run.shortlist is not None or run.has_ended for run in members):
            chosen = _choose([run.shortlist for run in members if run.shortlist], max(run.common for run in members))
            yield from ((run, chosen) for run in waiting if run.task.workload["family"] == family)


def _will_start(run: TaskRun, runs: Mapping[str, TaskRun]) -> bool:
    """Says whether a task has yet to start its search, and waits for no other task."""
    is_free = all(runs[key].has_ended for key in run.task.after if key in runs)
    return run.stage == "resolving" or (run.stage == "waiting" and is_free)


def _choose(shortlists: list[Shortlist], count: int) -> list[Candidate]:
    """Chooses up to `count` candidates greedily: each helps most on the shapes where those before it are slow.

    Once none helps, those that are best over all shapes follow.
    """
    listings = defaultdict(list)  # for each candidate's key, the shapes that shortlist it and its loss there
    for shape, listed in enumerate(shortlists):
        for key, (loss, _) in listed.items():
            listings[key].append((shape, loss))
    losses = [_UNKNOWN_LOSS] * len(shortlists)  # on each shape, of the best candidate chosen so far
    chosen: list[Candidate] = []

    def merit(key: str) -> tuple[float, float, str]:
        gain = math.fsum(max(losses[shape] - loss, 0) for shape, loss in listings[key])
        return gain, math.fsum(_UNKNOWN_LOSS - loss for _, loss in listings[key]), key

    while listings and len(chosen) < count:
        key = max(listings, key=merit)
        first_shape, _ = listings[key][0]
        _, candidate = shortlists[first_shape][key]
        chosen.append(candidate)
        for shape, loss in listings.pop(key):
            losses[shape] = min(losses[shape], loss)
    return chosen
