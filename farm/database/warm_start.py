"""What other tasks' records can teach a search: candidates to try first, and trials to train on."""

import json

from sqlalchemy import Connection, select

from farm.canonical import digest
from farm.database.queries import Revoked, bodies
from farm.database.rows import task_key
from farm.database.schema import records, tasks
from farm.database.task_results import winners
from farm.records.history import History
from farm.records.types import Candidate, TaskId, Trial

_MOST_RELATED_TASKS = 32
_MOST_RELATED_BYTES = 3 << 20  # of JSON; a trace takes ten times that once it is parsed


def seeds(connection: Connection, task: TaskId, limit: int) -> list[Candidate]:
    revoked = Revoked(connection)
    rows = connection.execute(select(tasks.c.task, tasks.c.hardware).where(tasks.c.workload == task.workload)).all()
    kind = device_kind(task.hardware)
    others = [row.task for row in rows if row.task != task_key(task) and device_kind(row.hardware) == kind]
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


def most_related_tasks(trials: int) -> int:
    return max(1, min(_MOST_RELATED_TASKS, trials // 8))


def related(connection: Connection, keys: list[str], limit: int) -> list[Trial]:
    """From these tasks in equal shares: half of a share is a task's best, the rest is spread over its others."""
    revoked = Revoked(connection)
    ranked = [_ranked(connection, key, revoked) for key in keys]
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


def device_kind(hardware: str) -> str:
    return hardware.partition("-")[0]
