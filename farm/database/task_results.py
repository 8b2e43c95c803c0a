"""Finds each task's winner, or else its best trial.

Reading whole histories would be slow. So the index picks the few records that decide a task's result, and `History`
applies its rules to those.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from sqlalchemy import Connection, func, select

from farm.canonical import Json, digest
from farm.database.queries import Revocations, batched, bodies, each_workload
from farm.database.rows import TaskRow, short_key, short_label, task_key
from farm.database.schema import labels, records, tasks, workloads
from farm.errors import InputError
from farm.hardware.classes import HardwareClass, parse_class
from farm.records.history import History, Winner
from farm.records.labels import describe_size, normalize_dtype, normalize_name, options_of
from farm.records.types import Final, TaskId, Toolchain, Trial, names_of, task_id

_SHORTEST_KEY_PREFIX = 6
_TASKS_PER_QUERY = 500


@dataclass(frozen=True)
class Selection:
    """Selects the tasks that match every field that is set. Except in `shape`, one of a field's values is enough."""

    workloads: Sequence[str] = ()  # a name, a glob of names, or the start of a key
    hardware: Sequence[str] = ()  # a selector or an exact class
    campaigns: Sequence[str] = ()
    tuners: Sequence[str] = ()
    shape: Sequence[str] = ()  # NAME=VALUE, all of which must hold; also dtype, bias and activation

    def matches_name(self, name: str) -> bool:
        name = normalize_name(name)
        patterns = (pattern for length, listed in self._patterns.items() for pattern in listed.get(name[:length], ()))
        return short_label(name) in self._labels or any(fnmatchcase(name, pattern) for pattern in patterns)

    @cached_property
    def _labels(self) -> set[str]:
        return {short_label(normalize_name(wanted)) for wanted in self.workloads}

    @cached_property
    def _patterns(self) -> dict[int, dict[str, list[str]]]:
        """Returns the globs by the length of the plain text that they start with, and by that text.

        A campaign's selection has thousands, and each name is then tried against only a few.
        """
        found: dict[int, dict[str, list[str]]] = {}
        for pattern in map(normalize_name, self.workloads):
            if wildcard := re.search(r"[*?[]", pattern):
                found.setdefault(wildcard.start(), {}).setdefault(pattern[: wildcard.start()], []).append(pattern)
        return found

    def matches_shape(self, shape: Json) -> bool:
        sizes = {_normalize_size(f"{name}={describe_size(value)}") for name, value in shape.items()}
        return sizes.issuperset(map(_normalize_size, self.shape))


def _normalize_size(size: str) -> str:
    """Returns NAME=VALUE with a dtype in its standard spelling."""
    name, _, value = size.partition("=")
    return f"dtype={normalize_dtype(value)}" if name == "dtype" else size


@dataclass(frozen=True)
class TaskResult:
    """Holds a task's winner. If it has none, the result is provisional and holds its best trial."""

    record: Final | Trial  # the winner's final, or else the best trial
    winner: Winner | None
    trials: int  # the number of distinct candidates that were tried

    @property
    def task(self) -> TaskId:
        return task_id(self.record)

    @property
    def toolchain(self) -> Toolchain:
        return self.record["toolchain"]

    @property
    def best(self) -> Any:
        """Returns the winning finalist or the best trial. Either has `candidate`, `microseconds` and `samples`."""
        return self.winner.ranking[0] if self.winner else self.record


def known_class(name: str) -> HardwareClass | None:
    """Parses a hardware class's name. Returns None if it cannot, as for a device that only a later release knows."""
    try:
        return parse_class(name)
    except InputError:
        return None


def selected_tasks(connection: Connection, selection: Selection) -> list[TaskRow]:
    """Returns the tasks that match the selection. A shape may be that of any of a workload's aliases."""
    found = [TaskRow(*row) for row in connection.execute(select(tasks))]
    if selection.tuners:
        found = [row for row in found if row.tuner in selection.tuners]
    if selection.hardware:
        classes = filter(None, map(known_class, {row.hardware for row in found}))
        names = {hardware.name for hardware in classes if any(map(hardware.matches, selection.hardware))}
        found = [row for row in found if row.hardware in names]
    if selection.campaigns:
        spellings = {*selection.campaigns, *map(normalize_name, selection.campaigns)}
        query = select(labels.c.task).where(labels.c.campaign.in_(map(short_label, spellings)))
        in_campaigns = set(connection.scalars(query))
        found = [row for row in found if row.task in in_campaigns]
    if selection.workloads:
        task_names = connection.execute(select(labels.c.task, labels.c.name))
        named = {task for task, name in task_names if selection.matches_name(name)}
        aliased = _aliased_workloads(connection, selection)
        starts = {wanted for wanted in selection.workloads if len(wanted) >= _SHORTEST_KEY_PREFIX}
        lengths = set(map(len, starts))
        keyed = {row.workload for row in found if any(row.workload[:length] in starts for length in lengths)}
        found = [row for row in found if row.task in named or row.workload in aliased or row.workload in keyed]
    return _of_shape(connection, found, selection) if selection.shape else found


def selected_results(connection: Connection, selection: Selection) -> list[TaskResult]:
    """Returns the results of the tasks that match the selection."""
    return list(_task_results(connection, [row.task for row in selected_tasks(connection, selection)]))


def _of_shape(connection: Connection, found: list[TaskRow], selection: Selection) -> list[TaskRow]:
    """Returns the tasks that have the selected shape, in their workloads or in the records that give their results."""
    matching = {
        workload["key"]
        for workload in each_workload(connection, (row.workload for row in found))
        if any(selection.matches_shape(options_of(workload) | alias["shape"]) for alias in names_of(workload))
    }
    others = _task_results(connection, [row.task for row in found if row.workload not in matching])
    matching |= {each.record["workload"] for each in others if selection.matches_shape(each.record["shape"])}
    return [row for row in found if row.workload in matching]


def _aliased_workloads(connection: Connection, selection: Selection) -> set[str]:
    """Returns the keys of the workloads that have a selected name among their aliases.

    Records carry only the name that the first campaign entry gave, so the `labels` table lacks the others.
    """
    keys = connection.scalars(select(workloads.c.key).where(workloads.c.body.contains('"aliases":'))).all()
    return {
        workload["key"]
        for workload in each_workload(connection, keys)
        if any(selection.matches_name(alias["name"]) for alias in names_of(workload))
    }


def winners(connection: Connection, keys: Sequence[str], revocations: Revocations) -> dict[str, Winner]:
    """Returns the winners of the tasks with these keys, by key. Tasks without one are left out."""
    found = {}
    for batch in batched(keys, _TASKS_PER_QUERY):
        newest = (records.c.time.desc(), records.c.id.desc())
        finals = _first_records(connection, batch, (records.c.kind == "final") & revocations.unrevoked, newest)
        finalists = {key: [each["candidate"] for each in final["finalists"]] for key, final in finals.items()}
        wrong = _wrong_trials(connection, finalists)
        for key, final in finals.items():
            history = revocations.finals_and_wrong_trials(connection, key) if wrong[key] else None
            if winner := (history or History([final], revocations.all)).winner():
                found[key] = winner
    return found


def _task_results(connection: Connection, keys: Sequence[str]) -> Iterator[TaskResult]:
    """Yields the result of each of these tasks that has a winner or a usable trial."""
    revocations = Revocations(connection)
    for batch in batched(keys, _TASKS_PER_QUERY):
        won = winners(connection, batch, revocations)
        provisional = _best_trials(connection, [key for key in batch if key not in won], revocations)
        counting = (
            select(records.c.task, func.count(records.c.candidate.distinct()))
            .where(records.c.task.in_(batch), records.c.kind == "trial", revocations.unrevoked)
            .group_by(records.c.task)
        )
        counts = dict(connection.execute(counting).all())
        yield from (TaskResult(winner.final, winner, counts.get(key, 0)) for key, winner in won.items())
        yield from (TaskResult(trial, None, counts.get(key, 0)) for key, trial in provisional.items())


def _best_trials(connection: Connection, keys: list[str], revocations: Revocations) -> dict[str, Trial]:
    """Returns each task's `_best_trial`, by key. Tasks without one are left out."""
    fastest: dict[str, Trial] = {}
    for status in ("ok", "unchecked"):
        wanted = (records.c.kind == "trial") & (records.c.status == status) & revocations.unrevoked
        left = [key for key in keys if key not in fastest]
        order = (records.c.microseconds, records.c.candidate, records.c.id)  # ties must not follow the order of merging
        fastest |= _first_records(connection, left, wanted, order)
    wrong = _wrong_trials(connection, {key: [trial["candidate"]] for key, trial in fastest.items()})
    # Only if the fastest trial's candidate is barred must the task's whole history be read.
    best = {
        key: _best_trial(History([trial, *wrong[key]], revocations.all))
        or _best_trial(revocations.history(connection, key))
        for key, trial in fastest.items()
    }
    return {key: trial for key, trial in best.items() if trial}


def _best_trial(history: History) -> Trial | None:
    """Returns the fastest ok trial whose candidate is not barred. An unchecked one counts only if no other is left."""
    timed = [trial for trial in history.trials if trial["outcome"] == "ok"]
    timed.sort(key=lambda trial: (trial["check"]["kind"] == "unchecked", trial["microseconds"]))
    unservable = history.unservable(history.deciding_final())
    return next((trial for trial in timed if digest(trial["candidate"]) not in unservable), None)


def _first_records(connection: Connection, keys: list[str], wanted: Any, order: tuple[Any, ...]) -> dict[str, Any]:
    """Returns, by task key, the first in `order` of each task's records that meet the condition `wanted`."""
    first = select(records.c.serial).where(records.c.task == tasks.c.task, wanted).order_by(*order).limit(1)
    serials = connection.scalars(select(first.scalar_subquery()).select_from(tasks).where(tasks.c.task.in_(keys)))
    found = map(json.loads, bodies(connection, filter(None, serials)))
    return {task_key(task_id(record)): record for record in found}


def _wrong_trials(connection: Connection, candidates: dict[str, list[Any]]) -> dict[str, list[Trial]]:
    """Returns the trials that found these candidates wrong. Both the argument and the result are by task key."""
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
