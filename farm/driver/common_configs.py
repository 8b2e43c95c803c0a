"""An entry's `common`: once all shapes of a kernel are searched, the best candidates are measured on each."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

from farm.canonical import digest
from farm.driver.task_run import Shortlist, TaskRun
from farm.records.types import Candidate, Trial

_UNKNOWN = math.log(1.5)  # the loss assumed of a candidate that is not on a shape's shortlist


def shortlist(trials: Iterable[Trial], searched: int | None, length: int) -> Shortlist:
    """From the search's own trials, which come first, so that a rerun chooses the same."""
    times = [(each["microseconds"], each["candidate"]) for each in islice(trials, searched) if each["outcome"] == "ok"]
    best = sorted((time or math.inf, digest(candidate), candidate) for time, candidate in times)[:length]
    return {key: (math.log(time / best[0][0]), candidate) for time, key, candidate in best}


def due(runs: Mapping[str, TaskRun], active: Sequence[TaskRun]) -> Iterator[tuple[TaskRun, list[Candidate]]]:
    """The runs that have waited long enough, each with its family's common candidates."""
    if not (waiting := [run for run in active if run.shortlist is not None and run.owed is None]):
        return
    families = defaultdict(list)
    for run in runs.values():
        if run.common:
            families[run.task.workload["family"]].append(run)
    # Tasks may wait for these to end, as with tied knobs.
    is_stalled = len(waiting) == len(active) and not any(_will_start(run, runs) for run in runs.values())
    for family in dict.fromkeys(run.task.workload["family"] for run in waiting):
        members = families[family]
        if is_stalled or all(run.shortlist is not None or run.has_ended for run in members):
            chosen = _cover([run.shortlist for run in members if run.shortlist], max(run.common for run in members))
            yield from ((run, chosen) for run in waiting if run.task.workload["family"] == family)


def _will_start(run: TaskRun, runs: Mapping[str, TaskRun]) -> bool:
    is_free = all(runs[key].has_ended for key in run.task.after if key in runs)
    return run.stage == "resolving" or (run.stage == "waiting" and is_free)


def _cover(shortlists: list[Shortlist], count: int) -> list[Candidate]:
    """Each next one helps most where those before it are slow; once none helps, the best of the rest follow."""
    places = defaultdict(list)
    for shape, listed in enumerate(shortlists):
        for key, (loss, _) in listed.items():
            places[key].append((shape, loss))
    losses, chosen = [_UNKNOWN] * len(shortlists), list[Candidate]()

    def merit(key: str) -> tuple[float, float, str]:
        gain = math.fsum(max(losses[shape] - loss, 0) for shape, loss in places[key])
        return gain, math.fsum(_UNKNOWN - loss for _, loss in places[key]), key

    while places and len(chosen) < count:
        key = max(places, key=merit)
        chosen.append(shortlists[places[key][0][0]][key][1])
        for shape, loss in places.pop(key):
            losses[shape] = min(losses[shape], loss)
    return chosen
