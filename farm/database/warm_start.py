"""Warm-starts a search from other tasks' records, with candidates to try first and trials to train on."""

import json
from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, select

from farm.canonical import canonical, digest
from farm.database.json_list import JsonList
from farm.database.queries import Revocations, bodies, each_workload
from farm.database.rows import short_label, task_key
from farm.database.schema import labels, records, tasks, workloads
from farm.database.task_results import winners
from farm.records.types import Candidate, TaskId, Trial, Workload

_MAX_RELATED_TASKS = 32
_MAX_RELATED_BYTES = 3 << 20  # of JSON; a trace takes ten times that once it is parsed

# These run for each task, and building a statement takes longer than running it.
_TASKS_OF_WORKLOAD = select(tasks.c.task, tasks.c.hardware).where(tasks.c.workload == bindparam("workload"))
_RANKED_TRIALS = (
    select(records.c.serial)
    .where(records.c.task == bindparam("task"), records.c.kind == "trial", records.c.status != "unchecked")
    .order_by(records.c.status != "ok", records.c.microseconds, records.c.serial)
)


def seeds(connection: Connection, task: TaskId, limit: int) -> list[Candidate]:
    """Returns up to `limit` distinct, unrevoked candidates for the task's workload, the most promising first.

    First come its winners on this class under other toolchains, then its fastest imported trials, which are unchecked,
    and then its winners on other classes of the same kind of device.
    """
    if not (rows := connection.execute(_TASKS_OF_WORKLOAD, {"workload": task.workload}).all()):
        return []
    revocations = Revocations(connection)
    kind = device_kind(task.hardware)
    others = [row.task for row in rows if row.task != task_key(task) and device_kind(row.hardware) == kind]
    won = sorted(winners(connection, others, revocations).values(), key=lambda winner: -winner.final["time"])
    fastest_imports = (
        select(records.c.serial)
        .where(records.c.task.in_([row.task for row in rows]), records.c.kind == "trial")
        .where(records.c.status == "unchecked", revocations.unrevoked)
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
        for revocation in revocations.all
        if revocation.get("workload") == task.workload and revocation.get("hardware", task.hardware) == task.hardware
    }
    distinct = {digest(candidate): candidate for candidate in ordered}
    return [candidate for key, candidate in distinct.items() if key not in withdrawn][:limit]


class Namesakes:
    """Finds the workloads that had a task's name and shape, but another definition.

    That is what a user's edit of a function leaves behind, or a release that computes a kernel differently. They are
    from earlier runs, and no index leads to them, so they are read once and not for each task.
    """

    def __init__(self) -> None:
        # By class and tuner, by name, and by family: each workload's key and its task's.
        self._named: dict[tuple[str, str], dict[str, dict[str, list[tuple[str, str]]]]] = {}
        self._shaped: dict[tuple[str, str, str, str], dict[str, list[str]]] = {}  # those tasks' keys, by shape

    def seeds(self, connection: Connection, task: TaskId, workload: Workload, limit: int) -> list[Candidate]:
        """Returns their winners on the task's class, newest first."""
        place, name, shape = (task.hardware, workload["tuner"]), short_label(workload["name"]), workload["shape"]
        if place not in self._named:
            self._named[place] = _tasks_by_name(connection, *place)
        keys = []
        for family, members in self._named[place].get(name, {}).items():
            if family != short_label(workload["family"]):
                if (group := (*place, name, family)) not in self._shaped:
                    self._shaped[group] = _tasks_by_shape(connection, members)
                keys += self._shaped[group].get(canonical(shape), [])
        won = winners(connection, keys, Revocations(connection)).values() if keys else ()
        return [winner.candidate for winner in sorted(won, key=lambda winner: -winner.final["time"])[:limit]]


def _tasks_by_name(connection: Connection, hardware: str, tuner: str) -> dict[str, dict[str, list[tuple[str, str]]]]:
    query = (
        select(labels.c.name, workloads.c.family, tasks.c.workload, tasks.c.task)
        .join_from(tasks, labels, labels.c.task == tasks.c.task)
        .join(workloads, workloads.c.key == tasks.c.workload)
        .where(tasks.c.hardware == hardware, tasks.c.tuner == tuner)
    )
    found: dict[str, dict[str, list[tuple[str, str]]]] = {}
    for name, family, workload, task in connection.execute(query.distinct()):
        found.setdefault(name, {}).setdefault(family, []).append((workload, task))
    return found


def _tasks_by_shape(connection: Connection, members: list[tuple[str, str]]) -> dict[str, list[str]]:
    shapes = {each["key"]: canonical(each["shape"]) for each in each_workload(connection, dict(members))}
    found = defaultdict(list)
    for workload, task in members:
        found[shapes[workload]].append(task)
    return found


def related_task_count(trials: int) -> int:
    """Returns how many tasks a sample of this many related trials should be drawn from."""
    return max(1, min(_MAX_RELATED_TASKS, trials // 8))


def related(connection: Connection, keys: list[str], limit: int) -> Sequence[Trial]:
    """Returns up to `limit` checked trials of these tasks, in equal shares, and fewer if the trials are large.

    Half of a share is the task's fastest trials. The other half is spread evenly over the rest, failures included.
    """
    revocations = Revocations(connection)
    query = _RANKED_TRIALS.where(revocations.unrevoked) if revocations.all else _RANKED_TRIALS
    ranked = [list(connection.scalars(query, {"task": key}).all()) for key in keys]  # fastest first, failures last
    best_serials = [serials[0] for serials in ranked if serials]
    if sizes := [len(body) for body in bodies(connection, best_serials)]:
        limit = min(limit, max(len(ranked), _MAX_RELATED_BYTES // max(sizes)))
    chosen: list[int] = []
    # The tasks with the fewest trials come first, so that the others divide what those leave of their shares.
    for done, serials in enumerate(sorted(ranked, key=len)):
        share = min(len(serials), (limit - len(chosen)) // (len(ranked) - done))
        best = (share + 1) // 2
        rest, wanted = serials[best:], share - best
        chosen += serials[:best] + [rest[index * len(rest) // wanted] for index in range(wanted)]
    return JsonList(list(bodies(connection, chosen)))


def device_kind(hardware: str) -> str:
    """Returns the first part of a hardware class's name, such as "cpu" or "cuda"."""
    return hardware.partition("-")[0]
