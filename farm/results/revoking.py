"""`farm revoke`: a revocation is for ever, so each must name something that is there."""

import time
from datetime import datetime

from sqlalchemy import case, func, select

from farm.canonical import digest
from farm.database.schema import records
from farm.database.store import Store
from farm.database.task_results import Selection
from farm.errors import InputError
from farm.records.labels import describe_task
from farm.records.types import Revocation, stamp

_SHORTEST_KEY = 6
_TASKS_QUOTED = 10


def of_records(store: Store, ids: list[str], reason: str) -> tuple[Revocation, str]:
    """The revocation, not yet stored, and what it names in words; so too the others."""
    query = select(records.c.id).where(records.c.id.in_(ids), records.c.kind.in_(["trial", "final", "heuristic"]))
    known = store.database.read(lambda connection: set(connection.scalars(query)))
    if unknown := [identity for identity in ids if identity not in known]:
        raise InputError(f"{store.name} has no trial or final with the id {unknown[0]}")
    revocation = _revocation(reason)
    revocation["records"] = sorted(known)
    return revocation, f"{len(known)} of the records"


def of_node(store: Store, node: str, since: str | None, until: str | None, reason: str) -> tuple[Revocation, str]:
    """The span ends now unless `until` says otherwise, so that a repaired node counts again."""
    start, end = _moment(since) if since else 0.0, _moment(until) if until else time.time()
    in_span = func.count(case((records.c.time.between(start, end), 1)))
    query = select(records.c.node, in_span).where(records.c.task != "")
    counts = store.database.read(lambda connection: dict(connection.execute(query.group_by(records.c.node)).all()))
    if node not in counts:
        raise InputError(f"{store.name} has no record from the node {node!r}; it has {', '.join(sorted(counts))}")
    if not counts[node]:
        raise InputError(f"{node} made no record in that time")
    revocation = _revocation(reason)
    revocation.update({"node": node, "since": start, "until": end})
    return revocation, f"{counts[node]} of the records, from {node}"


def of_candidate(
    store: Store, selection: Selection, candidate: str | None, everywhere: bool, reason: str
) -> tuple[Revocation, str]:
    """`candidate` is the start of a key; None means the winner."""
    standings = store.winners(selection)
    named = {}
    for standing in standings:
        keys = {digest(standing.best["candidate"])}
        if candidate:
            history = store.history(standing.task)
            tried = [*history.trials, *(each for final in history.finals for each in final["finalists"])]
            keys = {key for each in tried if (key := digest(each["candidate"])).startswith(candidate)}
        for key in keys:
            named[standing.record["workload"], "" if everywhere else standing.record["hardware"], key] = standing
    if not named or (candidate and len(candidate) < _SHORTEST_KEY):
        what = (
            f"candidate whose key starts with {candidate} ({_SHORTEST_KEY} digits at least)" if candidate else "winner"
        )
        raise InputError(f"{store.name} has no such {what}: see `farm show --explain`")
    workloads = store.workloads(key for key, _, _ in named)
    if len(named) > 1:
        lines = [
            f"{describe_task(each.record, workloads.get(key[0]))}: workload {key[0][:12]}, candidate {key[2][:12]}"
            for key, each in named.items()
        ]
        heading = (
            f"that names {len(named)} candidates; choose one with --shape, --hardware, --candidate or --workload KEY:"
        )
        raise InputError("\n  ".join([heading, *lines[:_TASKS_QUOTED]]))
    (((workload, hardware, key), standing),) = named.items()
    revocation = _revocation(reason)
    revocation.update({"workload": workload, "candidate": key})
    if hardware:
        revocation["hardware"] = hardware
    task = describe_task(standing.record, workloads.get(workload))
    return revocation, f"candidate {key[:12]} of {task}{' and every other class' * everywhere}"


def _revocation(reason: str) -> Revocation:
    return {**stamp(), "kind": "revocation", "reason": reason}


def _moment(text: str) -> float:
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise InputError(f"{text!r} is not a time: write it as 2030-01-31 or 2030-01-31T14:30+01:00") from None
