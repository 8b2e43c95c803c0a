"""Where each task stands. The index picks the few records that decide it, and `History` judges those."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from sqlalchemy import Connection, func, select

from farm.canonical import Json, digest
from farm.database.queries import Revoked, batched, bodies, each_workload
from farm.database.rows import TaskRow, short_key, short_label, task_key
from farm.database.schema import labels, records, tasks, workloads
from farm.errors import InputError
from farm.hardware.classes import HardwareClass, parse_class
from farm.records.history import History, Winner
from farm.records.labels import as_typed, describe_size, options_of
from farm.records.types import Final, TaskId, Toolchain, Trial, names_of, task_id


@dataclass(frozen=True)
class Selection:
    """Tasks that match every field that is set, and any of the values in a field."""

    workloads: Sequence[str] = ()  # a name, a glob of names, or the start of a key
    hardware: Sequence[str] = ()  # a selector or an exact class
    campaigns: Sequence[str] = ()
    tuners: Sequence[str] = ()
    shape: Sequence[str] = ()  # NAME=VALUE, all of which must hold; also dtype, bias and activation

    def has_name(self, name: str) -> bool:
        name = as_typed(name)
        return any(short_label(name) == short_label(wanted) or fnmatchcase(name, wanted) for wanted in self._patterns)

    @cached_property
    def _patterns(self) -> list[str]:
        return list(map(as_typed, self.workloads))

    def has_shape(self, shape: Json) -> bool:
        return set(self.shape) <= {f"{name}={describe_size(value)}" for name, value in shape.items()}


@dataclass(frozen=True)
class TaskResult:
    """A task that has a winner, or failing that, a best trial."""

    record: Final | Trial  # the one that names the candidate
    winner: Winner | None
    trials: int  # distinct candidates

    @property
    def task(self) -> TaskId:
        return task_id(self.record)

    @property
    def toolchain(self) -> Toolchain:
        return self.record["toolchain"]

    @property
    def best(self) -> Any:
        """The finalist or the trial: either has `candidate`, `microseconds` and `samples`."""
        return self.winner.ranking[0] if self.winner else self.record


def known_class(name: str) -> HardwareClass | None:
    """None for a kind of device that only a later version knows."""
    try:
        return parse_class(name)
    except InputError:
        return None


def selected_tasks(connection: Connection, selection: Selection) -> list[TaskRow]:
    found = [TaskRow(*row) for row in connection.execute(select(tasks))]
    if selection.tuners:
        found = [row for row in found if row.tuner in selection.tuners]
    if selection.hardware:
        classes = filter(None, map(known_class, {row.hardware for row in found}))
        names = {hardware.name for hardware in classes if any(map(hardware.matches, selection.hardware))}
        found = [row for row in found if row.hardware in names]
    if selection.campaigns:
        spellings = {*selection.campaigns, *map(as_typed, selection.campaigns)}
        query = select(labels.c.task).where(labels.c.campaign.in_(map(short_label, spellings)))
        in_campaigns = set(connection.scalars(query))
        found = [row for row in found if row.task in in_campaigns]
    if selection.workloads:
        called = connection.execute(select(labels.c.task, labels.c.name))
        named = {task for task, name in called if selection.has_name(name)}
        aliased = _aliased(connection, selection)
        keys = tuple(wanted for wanted in selection.workloads if len(wanted) >= 6)
        found = [row for row in found if row.task in named or row.workload in aliased or row.workload.startswith(keys)]
    return found


def selected(connection: Connection, selection: Selection) -> list[TaskResult]:
    found = list(standings(connection, [row.task for row in selected_tasks(connection, selection)]))
    if not selection.shape:
        return found
    shaped = {
        workload["key"]
        for workload in each_workload(connection, (each.record["workload"] for each in found))
        if any(selection.has_shape(options_of(workload) | alias["shape"]) for alias in names_of(workload))
    }
    return [each for each in found if each.record["workload"] in shaped or selection.has_shape(each.record["shape"])]


def _aliased(connection: Connection, selection: Selection) -> set[str]:
    """Keys of the workloads that an entry has called by a wanted name. Records carry only the first entry's."""
    keys = connection.scalars(select(workloads.c.key).where(workloads.c.body.contains('"aliases":'))).all()
    return {
        workload["key"]
        for workload in each_workload(connection, keys)
        if any(selection.has_name(alias["name"]) for alias in names_of(workload))
    }


def winners(connection: Connection, keys: Sequence[str], revoked: Revoked) -> dict[str, Winner]:
    """By task key, for those of `keys` that have one."""
    found = {}
    for batch in batched(keys, 500):
        newest = (records.c.time.desc(), records.c.id.desc())
        finals = _first(connection, batch, (records.c.kind == "final") & revoked.spared, newest)
        contenders = {key: [each["candidate"] for each in final["finalists"]] for key, final in finals.items()}
        wrong = _found_wrong(connection, contenders)
        for key, final in finals.items():
            if winner := History([final, *wrong[key]], revoked.revocations).winner():
                found[key] = winner
    return found


def standings(connection: Connection, keys: Sequence[str]) -> Iterator[TaskResult]:
    revoked = Revoked(connection)
    for batch in batched(keys, 500):
        won = winners(connection, batch, revoked)
        leading = _best_trials(connection, [key for key in batch if key not in won], revoked)
        counting = (
            select(records.c.task, func.count(records.c.candidate.distinct()))
            .where(records.c.task.in_(batch), records.c.kind == "trial", revoked.spared)
            .group_by(records.c.task)
        )
        counts = dict(connection.execute(counting).all())
        yield from (TaskResult(winner.final, winner, counts.get(key, 0)) for key, winner in won.items())
        yield from (TaskResult(trial, None, counts.get(key, 0)) for key, trial in leading.items())


def _best_trials(connection: Connection, keys: list[str], revoked: Revoked) -> dict[str, Trial]:
    fastest: dict[str, Trial] = {}
    for status in ("ok", "unchecked"):
        wanted = (records.c.kind == "trial") & (records.c.status == status) & revoked.spared
        left = [key for key in keys if key not in fastest]
        fastest |= _first(connection, left, wanted, (records.c.microseconds, records.c.candidate))
    wrong = _found_wrong(connection, {key: [trial["candidate"]] for key, trial in fastest.items()})
    best = {
        key: _best_trial(History([trial, *wrong[key]], revoked.revocations))
        or _best_trial(revoked.history(connection, key))
        for key, trial in fastest.items()
    }
    return {key: trial for key, trial in best.items() if trial}


def _best_trial(history: History) -> Trial | None:
    timed = [trial for trial in history.trials if trial["outcome"] == "ok"]
    timed.sort(key=lambda trial: (trial["check"]["kind"] == "unchecked", trial["microseconds"]))
    allowed = (
        trial for trial in timed if digest(trial["candidate"]) not in history.barred(trial["check"], trial["time"])
    )
    return next(allowed, None)


def _first(connection: Connection, keys: list[str], wanted: Any, order: tuple[Any, ...]) -> dict[str, Any]:
    """For each task, the first in `order` of its `wanted` records."""
    first = select(records.c.serial).where(records.c.task == tasks.c.task, wanted).order_by(*order).limit(1)
    serials = connection.scalars(select(first.scalar_subquery()).select_from(tasks).where(tasks.c.task.in_(keys)))
    found = map(json.loads, bodies(connection, filter(None, serials)))
    return {task_key(task_id(record)): record for record in found}


def _found_wrong(connection: Connection, candidates: dict[str, list[Any]]) -> dict[str, list[Trial]]:
    """For each task, the wrong trials of these candidates."""
    query = select(records.c.task, records.c.candidate, records.c.serial).where(
        records.c.task.in_(candidates), records.c.kind == "trial", records.c.status == "wrong"
    )
    rows = connection.execute(query).all()
    suspects = {(key, short_key(digest(each))) for key in {row.task for row in rows} for each in candidates[key]}
    found = defaultdict(list)
    for body in bodies(connection, (serial for key, candidate, serial in rows if (key, candidate) in suspects)):
        trial = json.loads(body)
        found[task_key(task_id(trial))].append(trial)
    return found
