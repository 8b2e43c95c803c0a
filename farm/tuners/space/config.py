"""Defines the plain data that spaces and searches exchange."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

Value = int | float | bool | str | None
Config = dict[str, Value]
Context = Mapping[str, Value]
ConfigKey = frozenset[tuple[str, Value]]
Observation = tuple[Config, float | None]  # a config and its time in microseconds, or None if it failed


@dataclass(frozen=True)
class Group:
    """Holds the observations of one task, which is one shape on one hardware class and toolchain.

    Times are compared only inside a group. `context` describes the task, with numbers (its shape) and strings (its
    class). A search learns most from the groups whose context is closest to its own.
    """

    context: Context
    observations: Sequence[Observation]


def key_of(config: Config) -> ConfigKey:
    return frozenset(config.items())


def distinct(configs: Iterable[Config]) -> list[Config]:
    return list({key_of(config): config for config in configs}.values())


def values_by_name(configs: Iterable[Mapping[str, Value]]) -> dict[str, list[Value]]:
    """Returns the distinct values of each name, in order of appearance."""
    values: dict[str, dict[Value, None]] = {}
    for config in configs:
        for name, value in config.items():
            values.setdefault(name, {})[value] = None
    return {name: list(seen) for name, seen in values.items()}
