"""What other tasks' records can teach a search: candidates to try first, and trials to train on."""

import json
from math import log
from typing import Any

from sqlalchemy import Connection, select

from farm.canonical import Json, digest
from farm.database.history import History
from farm.database.queries import Revoked, bodies, workloads_by_key
from farm.database.records import Candidate, TaskId, Trial
from farm.database.rows import label, task_key
from farm.database.schema import records, tasks, workloads
from farm.database.standings import winners

_MOST_RELATED_TASKS = 32
_MOST_RELATED_BYTES = 3 << 20  # of JSON; a trace takes ten times that once it is parsed


def seeds(connection: Connection, task: TaskId, limit: int) -> list[Candidate]:
    revoked = Revoked(connection)
    rows = connection.execute(select(tasks.c.task, tasks.c.hardware).where(tasks.c.workload == task.workload)).all()
    others = [row.task for row in rows if row.task != task_key(task) and _kind(row.hardware) == _kind(task.hardware)]
    won = sorted(winners(connection, others, revoked).values(), key=lambda winner: -winner.final["time"])
    fastest_imports = (
        select(records.c.serial)
        .where(records.c.task.in_([row.task for row in rows]), records.c.kind == "trial")
        .where(records.c.status == "unchecked", revoked.spared)
        .order_by(records.c.microseconds, records.c.id)
        .limit(4 * limit)  # some are repeats
    )
    imports = map(json.loads, bodies(connection, connection.scalars(fastest_imports)))
    ordered = [
        *(winner.candidate for winner in won if winner.final["hardware"] == task.hardware),
        *(trial["candidate"] for trial in sorted(imports, key=lambda trial: trial["microseconds"])),
        *(winner.candidate for winner in won if winner.final["hardware"] != task.hardware),
    ]
    withdrawn = {
        revocation.get("candidate")
        for revocation in revoked.revocations
        if revocation.get("workload") == task.workload and revocation.get("hardware", task.hardware) == task.hardware
    }
    distinct = {digest(candidate): candidate for candidate in ordered}
    return [candidate for key, candidate in distinct.items() if key not in withdrawn][:limit]


def related(connection: Connection, family: str, exclude: TaskId, limit: int) -> list[Trial]:
    """From the nearest tasks in equal shares: half of a share is a task's best, the rest is spread over its others."""
    query = (
        select(tasks.c.task, tasks.c.workload, tasks.c.hardware)
        .join(workloads, workloads.c.key == tasks.c.workload)
        .where(workloads.c.family == label(family), tasks.c.task != task_key(exclude))
    )
    rows = [row for row in connection.execute(query) if _kind(row.hardware) == _kind(exclude.hardware)]
    known = workloads_by_key(connection, [exclude.workload, *(row.workload for row in rows)])
    shape = known[exclude.workload]["shape"] if exclude.workload in known else {}
    rows.sort(key=lambda row: (_distance(shape, known[row.workload]["shape"]), row.hardware != exclude.hardware))
    revoked = Revoked(connection)
    ranked = [_ranked(connection, row.task, revoked) for row in rows[: max(1, min(_MOST_RELATED_TASKS, limit // 8))]]
    if sizes := [len(body) for body in bodies(connection, (serial for serials in ranked for serial in serials[:1]))]:
        limit = min(limit, max(len(ranked), _MOST_RELATED_BYTES // max(sizes)))
    chosen: list[int] = []
    for done, serials in enumerate(sorted(ranked, key=len)):
        share = min(len(serials), (limit - len(chosen)) // (len(ranked) - done))
        best = (share + 1) // 2
        rest, wanted = serials[best:], share - best
        chosen += serials[:best] + [rest[index * len(rest) // wanted] for index in range(wanted)]
    return History(map(json.loads, bodies(connection, chosen))).trials


def _ranked(connection: Connection, task: str, revoked: Revoked) -> list[int]:
    query = (
        select(records.c.serial)
        .where(records.c.task == task, records.c.kind == "trial", records.c.status != "unchecked", revoked.spared)
        .order_by(records.c.status != "ok", records.c.microseconds, records.c.serial)
    )
    return list(connection.scalars(query))


def _kind(hardware: str) -> str:
    return hardware.partition("-")[0]


def _distance(one: Json, other: Json) -> float:
    return sum(_apart(value, other.get(name)) for name, value in one.items())


def _apart(one: Any, other: Any) -> float:
    if all(isinstance(value, int | float) and value > 0 for value in (one, other)):
        return abs(log(one) - log(other))
    return float(one != other)
