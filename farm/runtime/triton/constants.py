"""Launches a kernel with other values for constexprs that its host code fixes, and adapts the grid to them.

A candidate names only the constants that it changes. For each axis of the grid that counts tiles of those, it has a
rule such as `"grid[0]": "M/BLOCK_M 1/BLOCK_N"`. The axis is then proportional to the number of tiles of BLOCK_M in the
argument M, and to one over BLOCK_N, whose extent only the host knows. Rules are stored with the candidates, so a winner
runs on the grid that it was checked on whatever a later version would infer.

A candidate may also have keys that change the kernel's code, as rewriting.py does. Of those, `"grid.order": "1 2 -0"`
moves the program's axes 1, 2 and 0 to the first, second and third place of the grid, and reverses axis 0.
"""

from collections.abc import Callable, Mapping
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # `farm show` reads the rules too, and imports no Triton
    from farm.runtime.triton.intercept import Arguments, Keywords

GRID_RULES = ("grid[0]", "grid[1]", "grid[2]")
LOOP_STAGES, LOOP_UNROLL, ORDER = CODE_KEYS = ("loops.stages", "loops.unroll", "grid.order")
LOOP_KEYS = {LOOP_STAGES: "num_stages", LOOP_UNROLL: "loop_unroll_factor"}  # with their names in `tl.range`


def count_tiles(extent: int, tile: int) -> int:
    return -(-extent // tile)


def grid_rule(tiles: Mapping[str, str | None]) -> str:
    """Returns the rule of an axis, given the name of each of its tiles and of the argument that it covers, if any."""
    return " ".join(f"{extent or 1}/{tile}" for tile, extent in sorted(tiles.items()))


def rule_tiles(rule: str) -> dict[str, str | None]:
    """Does the reverse of `grid_rule`."""
    return {tile: None if extent == "1" else extent for extent, tile in (term.split("/") for term in rule.split())}


def order_text(order: list[tuple[int, bool]]) -> str:
    """Returns the value of `ORDER`, given the program's axis at each place of the grid and whether it is reversed."""
    return " ".join(f"{'-' * is_reversed}{axis}" for axis, is_reversed in order)


def order_of(text: str) -> list[tuple[int, bool]]:
    """Does the reverse of `order_text`."""
    return [(int(term[-1]), term[0] == "-") for term in text.split()]


class ConstantChange:
    """Rewrites the launches of one task. `changes` are new values and grid rules, and `fixed` the program's values."""

    def __init__(self, changes: Mapping[str, Any], fixed: Mapping[str, Any], parameters: list[str]) -> None:
        self._new = {name: value for name, value in changes.items() if name not in (*GRID_RULES, *CODE_KEYS)}
        self._order = [axis for axis, _ in order_of(changes.get(ORDER, ""))]
        self._positions = {name: index for index, name in enumerate(parameters)}
        self._rules = {axis: rule_tiles(changes[key]) for axis, key in enumerate(GRID_RULES) if key in changes}
        self._defaults = fixed

    def __call__(self, args: "Arguments", kwargs: "Keywords") -> tuple["Arguments", "Keywords"]:
        given = partial(self._given, args, kwargs)
        new_args, new_kwargs = list(args), dict(kwargs)
        for name, value in self._new.items():
            if self._positions[name] < len(args):
                new_args[self._positions[name]] = value
            else:
                new_kwargs[name] = value
        if callable(grid := kwargs.get("grid")):
            # The function sees the program's own values, since it may as well have taken them from its closure.
            old = {name: given(name) for name in self._new}
            new_kwargs["grid"] = lambda meta: self._adapted(grid({**meta, **old}), given)
        elif grid is not None:
            new_kwargs["grid"] = self._adapted(grid, given)
        return tuple(new_args), new_kwargs

    def of_grid(self, args: "Arguments", kwargs: "Keywords") -> Callable[[Any], tuple[int, ...]]:
        """Returns a function that adapts the program's grid on launches with these scalars. It holds no tensor."""
        names = {name for tiles in self._rules.values() for pair in tiles.items() for name in pair if name}
        return partial(self._adapted, given={name: self._given(args, kwargs, name) for name in names}.get)

    def _given(self, args: "Arguments", kwargs: "Keywords", name: str) -> Any:
        position = self._positions[name]
        value = args[position] if position < len(args) else kwargs.get(name, self._defaults.get(name))
        return getattr(value, "value", value)

    def _adapted(self, grid: Any, given: Callable[[str], Any]) -> tuple[int, ...]:
        sizes = [int(size) for size in grid]
        for axis, tiles in self._rules.items():
            sizes += [1] * (axis + 1 - len(sizes))
            after = before = 1
            for tile, extent in tiles.items():
                old, new = given(tile), self._new[tile]
                after *= count_tiles(given(extent), new) if extent else old
                before *= count_tiles(given(extent), old) if extent else new
            sizes[axis] = count_tiles(sizes[axis] * after, before or 1)
        return tuple([*sizes, 1, 1][axis] for axis in self._order) or tuple(sizes)


class ChangedBinary:
    """Takes the program's grid, and launches a binary with changed constants on the grid that goes with those."""

    def __init__(self, binary: Any, grid_change: Callable[[Any], tuple[int, ...]]) -> None:
        self.binary, self._grid_change = binary, cache(grid_change)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "binary"), name)

    def __getitem__(self, grid: Any) -> Any:
        return self.binary[self._grid_change(tuple(grid))]

    def run(self, x: int, y: int, z: int, *rest: Any) -> Any:
        return self.binary.run(*self._grid_change((x, y, z)), *rest)


class StockBinary:
    """Stands for the binary that a launch would have returned with the program's own constants.

    A program may keep that binary and launch it again with a grid of its own, so it must not get the changed one. Few
    do, so it is compiled only when it is used. `changed` gives the binary for launches that are known to be alike.
    """

    def __init__(self, compile: Callable[[], Any], changed: Callable[[], ChangedBinary] | None) -> None:
        self._compile, self.changed = compile, changed

    @cached_property
    def _binary(self) -> Any:
        binary = self._compile()
        if hasattr(binary, "_init_handles"):  # as a launch would have
            binary._init_handles()
        return binary

    def __getattr__(self, name: str) -> Any:
        if name in ("_compile", "_binary"):
            raise AttributeError(name)
        return getattr(self._binary, name)

    def __getitem__(self, grid: Any) -> Any:
        return self._binary[grid]
