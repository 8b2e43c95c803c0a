"""Builds the revocations of `farm revoke`.

A revocation cannot be undone, so each function raises InputError unless it matches something in the database. Each
returns the revocation, not yet stored, and a description of what it revokes.
"""

import time
from datetime import datetime

from farm.canonical import digest
from farm.database.store import Store
from farm.database.task_results import Selection
from farm.errors import InputError
from farm.passwords import redact
from farm.records.labels import describe_task
from farm.records.types import Revocation, stamp

_MIN_KEY_DIGITS = 6
_MAX_LISTED_MATCHES = 10


def records_revocation(store: Store, ids: list[str], reason: str) -> tuple[Revocation, str]:
    """Builds a revocation of the trials, finals or heuristics with these ids."""
    known = store.known_ids(ids, kinds=["trial", "final", "heuristic"])
    if unknown := [record_id for record_id in ids if record_id not in known]:
        raise InputError(f"{store.name} has no trial or final with the id {unknown[0]}")
    revocation = _new_revocation(reason)
    revocation["records"] = sorted(known)
    return revocation, f"{len(known)} of the records"


def node_revocation(
    store: Store, node: str, since: str | None, until: str | None, reason: str
) -> tuple[Revocation, str]:
    """Builds a revocation of all that a node measured in a span of time.

    The span ends now unless `until` says otherwise, so that the node's records count again once it is repaired.
    Records that a fast clock has put in the future are then named one by one.
    """
    start, end = _parse_time(since) if since else 0.0, _parse_time(until) if until else time.time()
    counts = store.counts_by_node(start, end)
    if node not in counts:
        raise InputError(f"{store.name} has no record from the node {node!r}; it has {', '.join(sorted(counts))}")
    ahead = [] if until else store.ids_after(node, max(start, end))
    if not counts[node] and not ahead:
        raise InputError(f"{node} made no record in that time")
    revocation = _new_revocation(reason)
    revocation.update({"node": node, "since": start, "until": end})
    if ahead:
        revocation["records"] = ahead
    return revocation, f"{counts[node] + len(ahead)} of the records, from {node}"


def candidate_revocation(
    store: Store, selection: Selection, candidate: str | None, everywhere: bool, reason: str
) -> tuple[Revocation, str]:
    """Builds a revocation of one candidate of one workload, on one class or `everywhere`.

    `candidate` is the start of a key, and None means the winner. The arguments must match exactly one candidate.
    """
    results = store.winners(selection)
    matches = {}  # by workload key, class ("" for every class) and candidate key
    for result in results:
        keys = {digest(result.best["candidate"])}
        if candidate:
            history = store.history(result.task)
            tried = [*history.trials, *(each for final in history.finals for each in final["finalists"])]
            keys = {key for each in tried if (key := digest(each["candidate"])).startswith(candidate)}
        for key in keys:
            matches[result.record["workload"], "" if everywhere else result.record["hardware"], key] = result
    if not matches or (candidate and len(candidate) < _MIN_KEY_DIGITS):
        what = (
            f"candidate whose key starts with {candidate} ({_MIN_KEY_DIGITS} digits at least)"
            if candidate
            else "winner"
        )
        raise InputError(f"{store.name} has no such {what}: see `farm show --explain`")
    workloads = store.workloads(key for key, _, _ in matches)
    if len(matches) > 1:
        lines = [
            f"{describe_task(each.record, workloads.get(key[0]))}: workload {key[0][:12]}, candidate {key[2][:12]}"
            for key, each in matches.items()
        ]
        heading = (
            f"that names {len(matches)} candidates; choose one with --shape, --hardware, --candidate or --workload KEY:"
        )
        raise InputError("\n  ".join([heading, *lines[:_MAX_LISTED_MATCHES]]))
    (((workload, hardware, key), result),) = matches.items()
    revocation = _new_revocation(reason)
    revocation.update({"workload": workload, "candidate": key})
    if hardware:
        revocation["hardware"] = hardware
    task = describe_task(result.record, workloads.get(workload))
    return revocation, f"candidate {key[:12]} of {task}{' and every other class' * everywhere}"


def _new_revocation(reason: str) -> Revocation:
    return {**stamp(), "kind": "revocation", "reason": redact(reason)}


def _parse_time(text: str) -> float:
    """Parses an ISO 8601 date or time as a Unix time. It is local unless it has an offset."""
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise InputError(f"{text!r} is not a time: write it as 2030-01-31 or 2030-01-31T14:30+01:00") from None
