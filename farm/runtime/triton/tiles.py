"""Finds out which of a launch's constexprs are tiles, and how its grid follows from them.

A tile is the size of a block of positions. A count of tiles, such as a program id, may only be multiplied by it. If the
count also finds its way into an address, the constant is the size of a page, a group or a row of partial results, and
data was laid out for it.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from farm.runtime.triton.constants import count_tiles
from farm.runtime.triton.dataflow import UNKNOWN, Access, Dataflow, Value
from farm.runtime.triton.fingerprint import python_function
from farm.runtime.triton.launch import Launch, constexprs
from farm.runtime.triton.tensors import argument_tensors

_log = logging.getLogger(__name__)

_ARITHMETIC = ("sum", "product", "choice")


@dataclass(frozen=True)
class Role:
    """Says what a kernel does with one constant."""

    is_block: bool = False  # it is the size of a block of positions
    is_stepped: bool = False  # the grid or a loop goes over as many blocks as it takes
    is_laid_out: bool = False  # data, or a count that the host passes, depends on it
    axis: int | None = None  # of the grid, which counts its tiles
    extent: str | None = None  # the argument that those tiles cover, if there is one


def roles(launch: Launch) -> dict[str, Role]:
    """Returns the role of each integer constexpr that the host code fixes, or none if the source cannot be read."""
    if not (flow := read_dataflow(launch)):
        return {}
    names = [name for name, value in launch.constants.items() if type(value) is int]
    return {name: ConstantUses(launch, flow, name).role for name in names}


def read_dataflow(launch: Launch) -> Dataflow | None:
    """Returns the dataflow of a launch under any of its kernel's configs, or None if the source cannot be read."""
    knobs = {name for config in launch.own_configs for name in config.kwargs}
    try:
        meta = launch.meta(launch.own_configs[0])
        names = {name: _parameter(launch, name, meta.get(name, UNKNOWN), knobs) for name in launch.kernel.arg_names}
        return Dataflow(python_function(launch.kernel), names)
    except Exception as error:  # the kernel is then tuned as it would be with no `constants`
        _log.warning("%s cannot be analysed: %s: %s", launch.function.__name__, type(error).__name__, error)
        return None


def _parameter(launch: Launch, name: str, value: Any, knobs: set[str]) -> Value:
    if name in constexprs(launch.function) or value is None:
        return Value("constant", name=name, known=UNKNOWN if name in knobs else getattr(value, "value", value))
    return Value("argument", name=name, tensors=[*argument_tensors(value)])


def grid_of(launch: Launch, knobs: Mapping[str, Any] | None = None) -> tuple[int, ...]:
    """Returns the grid under the kernel's first config, with other values for these `knobs`.

    It has at least three axes, and is all zero if it is not known.
    """
    grid = launch.kwargs["grid"]
    with suppress(Exception):  # a grid function may work only inside a launch
        sizes = grid({**launch.meta(launch.own_configs[0]), **(knobs or {})}) if callable(grid) else grid
        return (*map(int, sizes), 1, 1)
    return (0, 0, 0)


class ConstantUses:
    """Answers questions about one constant in a kernel's dataflow."""

    def __init__(self, launch: Launch, flow: Dataflow, name: str) -> None:
        self._launch, self._flow, self.constant = launch, flow, flow.parameters[name]
        self.lanes = {value for value in flow.values if value.kind == "lanes" and self._is_in(value)}

    @cached_property
    def role(self) -> Role:
        loops = [value for value in self._flow.values if value.kind == "loop"]
        is_laid_out = self._count_reaches_an_address() or not all(map(self._follows, self._counters))
        is_laid_out |= any(map(self._is_shifted_by_data, self._factors))
        axes = {each.name for counter in self._counters for each in self._programs(counter)}
        axes -= {each.name for loop in loops if self._is_persistent(loop) for each in self._programs(loop.inputs[0])}
        axis = int(max(axes)) if len(axes) == 1 and max(axes).isdecimal() else None
        is_laid_out |= bool(axes) and axis is None
        # Such a loop may leap by the size of the grid, and a check on short lengths would not show the gaps.
        is_laid_out |= bool(axes and self.ends) and any(self._programs(each) and _loops(each) for each in self._factors)
        is_knob = self.constant.known is UNKNOWN  # whose grid is the author's affair
        extent = None if axis is None or is_knob else self._extent(grid_of(self._launch)[axis])
        return Role(bool(self.lanes), bool(self._counters or self.loops), is_laid_out, axis, extent)

    @cached_property
    def shares_its_axis(self) -> bool:
        """Tells whether a program id is split into the tile's number and other counts."""
        return any(each.kind in ("quotient", "remainder") and self._programs(each) for each in self._counters)

    @cached_property
    def loops(self) -> set[Value]:
        """Returns the loops that take one of its tiles at each turn."""
        loops = (value for value in self._flow.values if value.kind == "loop")
        return {loop for loop in loops if loop in self._counters or self._is_scaled(loop.inputs[2])}

    @cached_property
    def ends(self) -> list[Value]:
        """Returns the loops and comparisons in which its tiles meet an integer that is loaded from a tensor."""
        ends = ((value, self.parts(value)) for value in self._flow.values if value.kind in ("loop", "comparison"))
        return [end for end, parts in ends if self.constant in parts and any(p.is_loaded_integer for p in parts)]

    def parts(self, value: Value, loops: bool = True) -> set[Value]:
        """Returns what a position is made from: not the counts that split a program id, nor without `loops` the bounds
        of a loop's variable.
        """

        def inputs(each: Value) -> list[Value]:
            if each.kind in ("quotient", "remainder") and not self.is_division(each):
                return each.inputs[:1]
            return each.inputs if loops or each.kind != "loop" else []

        return value.sources(inputs)

    @cached_property
    def _factors(self) -> list[Value]:
        """Returns the values that are multiplied by the constant."""
        products = (value.inputs for value in self._flow.values if value.kind == "product")
        return [factor for pair in products for size, factor in (pair, pair[::-1]) if self._is_scaled(size)]

    @cached_property
    def _counters(self) -> set[Value]:
        """Returns the values that say which tile it is: those multiplied by the constant, and loops over its tiles."""
        loops = {each for each in self._flow.values if each.kind == "loop" and self._is_count(each.inputs[1], set())}
        terms = (term for factor in self._factors for term in factor.sources(self._terms))
        return loops | {term for term in terms if term.kind not in _ARITHMETIC and _varies(term)}

    def _is_shifted_by_data(self, factor: Value) -> bool:
        """Tells whether a tile's number is a program id mixed with loaded integers, as for packed sequences.

        The grid is then no multiple of a number of tiles.
        """
        return bool(self._programs(factor)) and any(each.is_loaded_integer for each in self.parts(factor, loops=False))

    def _terms(self, value: Value) -> list[Value]:
        """Returns the operands of arithmetic on a counter. In `pid - row * tiles`, the row is no counter."""
        is_whole_rows = value.kind == "product" and any(map(self._is_fixed_count, value.inputs))
        return value.inputs if value.kind in _ARITHMETIC and not is_whole_rows else []

    def _is_fixed_count(self, value: Value) -> bool:
        return not _varies(value) and self._is_count(value, set())

    def _is_in(self, value: Value) -> bool:
        return self.constant in value.sources()

    def is_masked(self, access: Access) -> bool:
        has_mask = access.mask is not None and bool(self.lanes & access.mask.sources())
        return has_mask and (access.condition is None or self._is_in(access.condition))

    def _is_scaled(self, value: Value) -> bool:
        """Tells whether the value is the constant, or a multiple of it that is the same in every program."""
        factors = value.sources(lambda each: each.inputs if each.kind == "product" else ())
        return self.constant in factors and not _varies(value)

    def is_division(self, value: Value) -> bool:
        return value.kind in ("quotient", "remainder") and self._is_scaled(value.inputs[1])

    def _is_count(self, value: Value, programs: set[Value]) -> bool:
        """Tells whether the value is a number of tiles that the kernel works out itself. `programs` count as such."""

        def parts(each: Value) -> list[Value]:
            if each.kind == "product":  # the other factor is a batch, or the tiles of another axis
                return [factor for factor in each.inputs if self._is_in(factor) or programs & factor.sources()]
            is_split = each.kind == "quotient" and not self.is_division(each)
            return each.inputs[:1] if is_split else each.inputs if each.kind in _ARITHMETIC else []

        ends = {each for each in value.sources(parts) if not parts(each) and (each.kind != "constant" or each.name)}
        return bool(ends) and all(end in programs or (self.is_division(end) and end.kind == "quotient") for end in ends)

    def _follows(self, counter: Value) -> bool:
        """Tells whether a counter takes more values when tiles are smaller, once the grid has been adapted."""
        if counter.kind == "loop":
            programs = {each for each in self._counters if each.kind == "program"}
            # A loop with a fixed number of turns is right within a program's own, larger share of the tiles.
            return self._is_count(counter.inputs[1], programs) or (bool(programs) and not _is_open(counter))
        if counter.kind == "remainder" or not self._programs(counter):
            return self._is_in(counter)
        return True

    def _count_reaches_an_address(self) -> bool:
        def inputs(value: Value) -> list[Value]:
            if value.kind in ("lanes", "loop", "comparison", "equality") or _is_offset(value, self.block_sizes):
                return []
            if value.kind == "quotient" and self._is_fixed_count(value.inputs[1]):  # a row, whatever the tile
                return []
            return value.inputs[:1] if value.kind in ("quotient", "remainder") else value.inputs

        reached = {value for access in self._flow.accesses for value in access.address.sources(inputs)}
        return bool(reached & (self._counters | self._running_counts())) or any(map(self.is_division, reached))

    def _running_counts(self) -> set[Value]:
        """Returns the variables that a loop over tiles advances by something else than the tile, as `scales += 1`."""
        return {
            variable
            for loop in self.loops
            for variable in loop.carried
            if variable in (last := variable.inputs[-1]).inputs and last.kind == "sum"
            if not any(self._is_in(step) or _varies(step) for step in last.inputs if step is not variable)
        }

    @cached_property
    def block_sizes(self) -> set[Value]:
        """Returns the constant, and all others that size a block."""
        lanes = (value for value in self._flow.values if value.kind == "lanes")
        return {self.constant, *(size for each in lanes for size in each.sources() if size.name)}

    def _programs(self, value: Value) -> set[Value]:
        """Returns the program ids that a value is made from, other than through a loop or a count of its tiles."""
        sources = value.sources(lambda each: () if each.kind == "loop" or self.is_division(each) else each.inputs)
        return {each for each in sources if each.kind == "program"}

    def _is_persistent(self, loop: Value) -> bool:
        """Tells whether a loop starts at its program's tile and leaps over those of the other programs."""
        start, stop, step = loop.inputs
        leaps = step.known != 1 if loop in self._counters else self._is_scaled(step) and step is not self.constant
        return leaps and bool(self._programs(start)) and not self._programs(stop)

    def _extent(self, programs: int) -> str | None:
        """Returns the argument that the kernel divides by the constant or compares its positions with, if the number
        of `programs` fits it.
        """
        divided = [value.inputs[0] for value in self._flow.values if self.is_division(value)]
        comparisons = [value for value in self._flow.values if value.kind == "comparison"]
        limits = [each for value in comparisons if self.lanes & value.sources() for each in value.inputs]
        is_shared = self.shares_its_axis
        if self.ends:  # another count may fit by chance, and a check on short lengths would not show that
            splitting = {value for counter in self._counters if self._programs(counter) for value in counter.sources()}
            divided, limits = [v.inputs[0] for v in self._flow.values if v in splitting and self.is_division(v)], []
        meta = self._launch.meta(self._launch.own_configs[0])
        for value in (*divided, *limits):
            size = meta.get(value.name) if value.kind in ("argument", "constant") else None
            if type(size) is int and size > 0 and value is not self.constant and self.constant.known > 0:
                tiles = count_tiles(size, self.constant.known)
                if programs == tiles or ((is_shared or value in divided) and programs % tiles == 0):
                    return value.name
        return None


def _varies(value: Value) -> bool:
    return any(each.kind in ("program", "loop", "loaded", "lanes") for each in value.sources())


def _loops(value: Value) -> bool:
    """Tells whether a value changes from one turn of a loop to the next."""
    return any(
        each.kind == "loop" or (each.kind == "choice" and each in each.inputs[-1].sources()) for each in value.sources()
    )


def _is_open(loop: Value) -> bool:
    """Tells whether a loop's number of turns is not known until the kernel runs."""
    return loop.inputs[1].known is UNKNOWN


def _is_offset(value: Value, sizes: set[Value]) -> bool:
    """Tells whether a value is a multiple of some block's size, and so counts elements and no longer tiles."""
    factors = value.sources(lambda each: each.inputs if each.kind == "product" else ())
    return value.kind == "product" and bool(factors & sizes)
