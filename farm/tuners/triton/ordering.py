"""Tasks that wait for others: shapes with tied knobs, and several kernels behind one function."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product

from farm.canonical import Json, digest
from farm.errors import FarmError
from farm.records.history import Winner
from farm.runtime.triton.launch import Launch
from farm.tuners.protocol import Case, Task


@dataclass(frozen=True)
class Found:
    task: Task
    size: float  # bytes in the arguments of all its launches
    launch: Launch | None = None


def ordered(found: list[Found], tie: list[str] | None) -> list[Task]:
    return _chained([_tied(item, found, tie) if tie else item.task for item in found])


def resolve(task: Task, winners: Mapping[str, Winner]) -> Task:
    return replace(task, cases=tuple(_resolved(case, winners) for case in task.cases))


def _resolved(case: Case, winners: Mapping[str, Winner]) -> Case:
    spec = dict(case.spec)
    if "companions" in spec:
        spec["companions"] = {
            key: [winners[key].candidate] if key in winners else own for key, own in spec["companions"].items()
        }
    if "follows" not in spec:
        return replace(case, spec=spec)
    leader, knobs = spec["follows"]
    if leader not in winners:
        raise FarmError(f"the shape that decides {', '.join(knobs)} for this one has no winner")
    decided = winners[leader].candidate
    spec["tied"] = {name: decided[name] for name in knobs if name in decided}
    return replace(case, spec=spec, digest=digest([case.digest, spec["tied"]]))


def _tied(item: Found, found: list[Found], knobs: list[str]) -> Task:
    """For each kernel, the shape that moves the most data chooses among the values that all can use."""
    task = item.task
    family = [other for other in found if other.task.workload["family"] == task.workload["family"]]
    leader = max(family, key=lambda other: (other.size, other.task.workload["key"]))
    if leader is not item:
        key = leader.task.workload["key"]
        return replace(_with_spec(task, {"follows": (key, knobs)}), after=(key,))
    unusable = [
        values
        for values in _settings(task, knobs)
        if any(
            o.launch and not o.launch.admitted(config | values for config in o.task.stock)
            for o in family
            if o is not item
        )
    ]
    task = _with_spec(task, {"unusable": unusable})
    return replace(task, cases=tuple(replace(c, digest=digest([c.digest, knobs])) for c in task.cases))


def _settings(task: Task, knobs: list[str]) -> list[Json]:
    configs = [*task.stock, *(config for space in task.spaces for config in space["configs"])]
    values = {name: [config[name] for config in configs if name in config] for name in knobs}
    for space in task.spaces:
        values = {name: [*known, *space["knobs"].get(name, ())] for name, known in values.items()}
    values = {name: list(dict.fromkeys(known)) for name, known in values.items() if known}
    return [dict(zip(values, row, strict=True)) for row in product(*values.values()) if row]


def _with_spec(task: Task, more: Json) -> Task:
    return replace(task, cases=tuple(replace(case, spec=case.spec | more) for case in task.cases))


def _chained(tasks: list[Task]) -> list[Task]:
    """A function's kernels are tuned last to first, so that the final check runs all of its winners together."""
    after = {task.workload["key"]: set(task.after) for task in tasks}

    def waits_for(key: str, other: str) -> bool:
        reached, frontier = {key}, {key}
        while frontier := {earlier for item in frontier for earlier in after[item]} - reached:
            reached |= frontier
        return other in reached

    for task in tasks:
        for other in (other for case in task.cases for other in case.spec.get("companions", ())):
            if not waits_for(other, task.workload["key"]):
                after[task.workload["key"]].add(other)
    return [replace(task, after=tuple(sorted(after[task.workload["key"]]))) for task in tasks]
