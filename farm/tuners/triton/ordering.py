"""Decides which tasks wait for which: shapes with tied knobs, and several kernels behind one function.

The tied knobs and their values go into the cases' digests, which trials store.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product

from farm.canonical import Json, digest
from farm.errors import FarmError
from farm.records.history import Winner
from farm.runtime.triton.launch import Launch
from farm.tuners.protocol import Case, Task


@dataclass(frozen=True)
class DiscoveredTask:
    """Holds a task with what is needed to order it among the others of its request."""

    task: Task
    size: float  # bytes in the arguments of all its launches
    launch: Launch | None = None  # its first; a host function has none


def ordered(discovered: list[DiscoveredTask], tie: list[str] | None) -> list[Task]:
    """Returns the tasks with their `after` set."""
    return _chained([_tied(item, discovered, tie) if tie else item.task for item in discovered])


def resolve(task: Task, winners: Mapping[str, Winner]) -> Task:
    """Gives a task what the tasks before it decided: the other kernels' winners, and the values of tied knobs."""
    return replace(task, cases=tuple(_resolved(case, winners) for case in task.cases))


def _resolved(case: Case, winners: Mapping[str, Winner]) -> Case:
    spec = dict(case.spec)
    if "other_kernels" in spec:
        spec["other_kernels"] = {
            key: [winners[key].candidate] if key in winners else own for key, own in spec["other_kernels"].items()
        }
    if "follows" not in spec:
        return replace(case, spec=spec)
    leader, knobs = spec["follows"]
    if leader not in winners:
        raise FarmError(f"the shape that decides {', '.join(knobs)} for this one has no winner")
    decided = winners[leader].candidate
    spec["tied"] = {name: decided[name] for name in knobs if name in decided}
    return replace(case, spec=spec, digest=digest([case.digest, spec["tied"]]))


def _tied(item: DiscoveredTask, discovered: list[DiscoveredTask], knobs: list[str]) -> Task:
    """Marks a task as the leader or as a follower among its kernel's shapes.

    The shape that moves the most data leads. It chooses the tied knobs among the values that every shape can use, and
    the others wait for its winner.
    """
    task = item.task
    family = [other for other in discovered if other.task.workload["family"] == task.workload["family"]]
    leader = max(family, key=lambda other: (other.size, other.task.workload["key"]))
    if leader is not item:
        key = leader.task.workload["key"]
        return replace(_with_spec(task, {"follows": (key, knobs)}), after=(key,))
    followers = [other for other in family if other is not item]
    unusable = [values for values in _value_combinations(task, knobs) if any(_rejects(f, values) for f in followers)]
    task = _with_spec(task, {"unusable": unusable})
    return replace(task, cases=tuple(replace(c, digest=digest([c.digest, knobs])) for c in task.cases))


def _rejects(item: DiscoveredTask, values: Json) -> bool:
    """Tells whether the task's pruning rejects all of its stock configs once they are given these values."""
    return item.launch is not None and not item.launch.admitted(config | values for config in item.task.stock)


def _value_combinations(task: Task, knobs: list[str]) -> list[Json]:
    """Returns every combination of the values that these knobs have in the task's stock configs and spaces."""
    configs = [*task.stock, *(config for space in task.spaces for config in space["configs"])]
    values = {name: [config[name] for config in configs if name in config] for name in knobs}
    for space in task.spaces:
        values = {name: [*known, *space["knobs"].get(name, ())] for name, known in values.items()}
    values = {name: list(dict.fromkeys(known)) for name, known in values.items() if known}
    return [dict(zip(values, row, strict=True)) for row in product(*values.values()) if row]


def _with_spec(task: Task, more: Json) -> Task:
    return replace(task, cases=tuple(replace(case, spec=case.spec | more) for case in task.cases))


def _chained(tasks: list[Task]) -> list[Task]:
    """Makes a function's kernels wait for each other, last to first, without creating a cycle.

    The one that is tuned last is then checked together with the winners of all the others.
    """
    after = {task.workload["key"]: set(task.after) for task in tasks}

    def waits_for(key: str, other: str) -> bool:
        reached, frontier = {key}, {key}
        while frontier := {earlier for item in frontier for earlier in after[item]} - reached:
            reached |= frontier
        return other in reached

    for task in tasks:
        for other in (other for case in task.cases for other in case.spec.get("other_kernels", ())):
            if not waits_for(other, task.workload["key"]):
                after[task.workload["key"]].add(other)
    return [replace(task, after=tuple(sorted(after[task.workload["key"]]))) for task in tasks]
