"""Turns the constexprs that host code fixes into knobs, for an entry with `constants`.

A space keeps them under "constants", each with the program's value and its place in the grid. The search sees a value
for every one of them, but a candidate has only those that it changes, so the stock candidates stay as they are.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from farm.canonical import Json
from farm.records.types import Candidate, Trial
from farm.runtime.triton.constants import GRID_RULES, grid_rule
from farm.runtime.triton.hazards import Hazards
from farm.runtime.triton.launch import Launch
from farm.runtime.triton.tensors import launch_tensors
from farm.runtime.triton.tiles import Role, roles
from farm.tuners.space import widen

_MOST_HALVINGS, _MOST_DOUBLINGS = 3, 3
_LARGEST_GROWN = 1 << 14


def tunable_constants(launches: Sequence[Launch], wanted: str | Sequence[str] | None, excluded: Sequence[str]) -> Json:
    """Returns the constants to search, each with its "own" value, its "values", its grid "axis" and its "extent".

    `wanted` is "auto" for those that are tiles, or the names that the entry lists. `excluded` are in lower case.
    """
    if not wanted:
        return {}
    launch, hazards = launches[0], [*map(Hazards, launches)]
    found, constants = roles(launch), {}
    for name, own in launch.constants.items():
        is_named, role = wanted != "auto" and name in wanted, found.get(name, Role())
        if name.lower() in excluded or not (is_named or wanted == "auto"):
            continue
        values = _named_values(own) if is_named else _tile_values(launch, name, role)
        values = [value for value in values if not why_refused(hazards, {name: value})]
        if is_named or len(values) > 1:
            constants[name] = {"own": own, "values": values, "axis": role.axis, "extent": role.extent}
    return constants


def safe_widening(launches: Sequence[Launch], own: list[Candidate]) -> Json:
    """Returns the widened values of each of an autotuner's knobs, less those that would be refused."""
    hazards = [*map(Hazards, launches)]
    return {
        name: [value for value in values if not why_refused(hazards, {name: value})]
        for name, values in widen(own).items()
    }


def why_refused(hazards: Sequence[Hazards], candidate: Candidate) -> str | None:
    """Says why no check could vouch for a candidate, given the hazards of each of a task's launches.

    It must be safe on all of them, and at least one must put it to the test.
    """
    if unsafe := next(filter(None, (each.why_unsafe(candidate) for each in hazards)), None):
        return unsafe
    untested = [each.why_untested(candidate) for each in hazards]
    return untested[0] if untested and all(untested) else None


def with_own_values(candidate: Candidate, constants: Json) -> Candidate:
    """Returns a candidate as the search sees it: with every constant, and with no rule for the grid."""
    own = {name: constant["own"] for name, constant in constants.items()}
    return {name: value for name, value in (own | candidate).items() if name not in GRID_RULES}


def as_candidate(config: Candidate, constants: Json) -> Candidate:
    """Does the reverse of `with_own_values`."""
    candidate = {name: v for name, v in config.items() if name not in constants or v != constants[name]["own"]}
    axes: dict[int, dict[str, str | None]] = defaultdict(dict)
    for name, constant in constants.items():
        if name in candidate and constant["axis"] is not None:
            axes[constant["axis"]][name] = constant["extent"]
    return candidate | {GRID_RULES[axis]: grid_rule(tiles) for axis, tiles in sorted(axes.items())}


def first_guesses(own: Candidate, constants: Json) -> list[Candidate]:
    """Returns the steps next to a kernel's only config, which gain more often than others and compile sooner.

    Each constant is doubled and halved, alone and then together with `num_warps`.
    """
    steps = [(name, factor) for name in constants if type(own[name]) is int for factor in (2, 0.5)]
    warps, stages = own["num_warps"], own["num_stages"]
    return [
        *(own | {name: int(own[name] * factor)} for name, factor in steps),
        *(own | {"num_warps": count} for count in (warps // 2, warps * 2, warps // 4)),
        *(own | {"num_stages": count} for count in (stages - 1, stages + 1)),
        *(own | {name: int(own[name] * factor), "num_warps": int(warps * factor)} for name, factor in steps),
    ]


def wrong_values(constants: Json, trials: Sequence[Trial]) -> set[tuple[str, int]]:
    """Returns each constant's name with each value that has given wrong results by itself, and no right one."""
    found = set()
    for name, constant in constants.items():
        own, tried = constant["own"], [trial for trial in trials if name in trial["candidate"]]
        alone = [trial for trial in tried if len(trial["candidate"].keys() & constants.keys()) == 1]
        wrong = {trial["candidate"][name] for trial in alone if trial["outcome"] == "wrong"}
        wrong -= {trial["candidate"][name] for trial in tried if trial["outcome"] == "ok"}
        found |= {(name, value) for value in wrong if isinstance(value, int) and isinstance(own, int)}
    return found


def is_ruled_out(config: Candidate, constants: Json, wrong: set[tuple[str, int]]) -> bool:
    """Tells whether a config has a wrong value, or one that is even further from the program's."""
    return any((config[name] - value) * (value - constants[name]["own"]) >= 0 for name, value in wrong)


def _named_values(own: object) -> list[Any]:
    if type(own) is bool:
        return [False, True]
    return list(_neighbours(own)) if type(own) is int and own > 0 else [own]


def _tile_values(launch: Launch, name: str, role: Role) -> list[Any]:
    """Returns the values that are worth a trial for a constant that the entry does not name."""
    own = launch.constants[name]
    if type(own) is not int or own < 1 or not role.is_block or role.is_laid_out:
        return [own]
    if role.is_stepped:
        return _neighbours(own)
    # One block has to cover a whole row, so it gains only by shrinking to that row.
    sizes = [size for other, size in launch.named.items() if type(size) is int and other != name]
    sizes += [size for tensor in launch_tensors(launch) for size in tensor.shape[-1:]]
    if any(own // 2 < size <= own for size in sizes):
        return [own]
    return sorted({own, *(1 << (size - 1).bit_length() for size in sizes if 1 < size < own)})


def _neighbours(own: int) -> list[int]:
    smaller = [own >> bits for bits in range(_MOST_HALVINGS, 0, -1) if own % (1 << bits) == 0]
    return [*smaller, own, *(own << bits for bits in range(1, _MOST_DOUBLINGS + 1) if own << bits <= _LARGEST_GROWN)]
