"""Describes a kernel and the trials of related ones to the config search, which learns from similar tasks."""

from collections import defaultdict
from collections.abc import Iterable

from farm.canonical import Json, canonical
from farm.records.types import Trial
from farm.tuners.space import Group


def context_of(shape: Json, sizes: Iterable[str], hardware: str) -> Json:
    """Returns a task's context. Its `shape` also has its model's arguments, so `sizes` names the kernel's own."""
    return {name: shape[name] for name in sizes if isinstance(shape.get(name), int)} | {"hardware": hardware}


def groups_of(trials: Iterable[Trial], sizes: Iterable[str]) -> list[Group]:
    """Groups trials whose times can be compared: those of one task on the same inputs."""
    by_task: defaultdict[str, list[Trial]] = defaultdict(list)
    for trial in trials:
        by_task[canonical([trial["workload"], trial["hardware"], trial["toolchain"], trial["check"]])].append(trial)
    return [
        Group(
            context_of(own[0]["shape"], sizes, own[0]["hardware"]), [(x["candidate"], x["microseconds"]) for x in own]
        )
        for own in by_task.values()
    ]
