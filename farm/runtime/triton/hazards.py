"""Finds the changes of a kernel that may be wrong although a check of its outputs passes.

A check stands for all launches with one signature, but it sees one set of integers, and cannot safely vary them. Short
sequences suit any block, and a page table that is in order suits any page size. Nor does a check show a load from
beyond a buffer whose result is thrown away. So these faults are looked for in the kernel's source.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch

from farm.records.types import Candidate
from farm.runtime.triton.constants import LOOP_STAGES, count_tiles
from farm.runtime.triton.dataflow import Access, Dataflow, Value
from farm.runtime.triton.guards import why_not_copyable
from farm.runtime.triton.launch import Launch, constexprs
from farm.runtime.triton.tensors import launch_tensors
from farm.runtime.triton.tiles import ConstantUses, grid_of, read_dataflow


class Hazards:
    """Judges candidates for one launch."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._by_constant: dict[str, _TileHazards] = {}

    def why_unsafe(self, candidate: Candidate) -> str | None:
        """Says why a candidate must not run on launches like this one, or returns None if a check may decide."""
        if LOOP_STAGES in candidate and not self._may_pipeline():
            return "its loops are not pipelined, since they may load what the kernel stores"
        is_split = candidate.get("num_ctas", 1) > 1 and all(each.num_ctas == 1 for each in self._launch.own_configs)
        if is_split and not self.may_split_programs():
            return "its programs are not spread over clusters, since they may load what the kernel stores"
        for name, value in self._changes(candidate).items():
            if why := self._why_no_constant() or self._of(name).why_unsafe(value):
                return f"{name} is left alone: {why}"
        for name, listed in self._knobs.items():
            if (value := candidate.get(name)) is not None and value not in listed:
                if not self._flow and _has_integers(self._launch):
                    return f"{name} keeps its listed values: the kernel cannot be analysed"
                if self._flow and (why := self._of(name).why_unsafe(value)):
                    return f"{name} keeps its listed values: {why}"
        return None

    def why_untested(self, candidate: Candidate) -> str | None:
        """Says why a check on these integers would say too little about a candidate that is not unsafe."""
        for name in (*self._changes(candidate), *self._regrouped(candidate)):
            if self._of(name).fits_in_one_tile(candidate):
                return f"{name} is left alone: the lengths that the kernel reads are too short to fill two tiles"
        return None

    def may_split_programs(self) -> bool:
        """Tells whether a program can be spread over a cluster, whose blocks do not wait for each other's stores."""
        is_ordered = any(map(self._launch.mentions, ("atomic", "debug_barrier", "volatile", "pointer_type")))
        return self._flow is not None and not is_ordered and not _updates(self._flow)

    @cached_property
    def _flow(self) -> Dataflow | None:
        return read_dataflow(self._launch)

    def _changes(self, candidate: Candidate) -> Candidate:
        own = self._launch.constants
        return {name: value for name, value in candidate.items() if name in own and value != own[name]}

    @cached_property
    def _knobs(self) -> dict[str, list[int]]:
        """Returns the values of each constexpr to which the kernel's configs give integers alone."""
        values = defaultdict(list)
        for config in self._launch.kernel.configs if self._launch.autotuned else ():
            for name in config.kwargs.keys() & constexprs(self._launch.function).keys():
                values[name].append(config.kwargs[name])
        return {name: each for name, each in sorted(values.items()) if all(type(value) is int for value in each)}

    def _regrouped(self, candidate: Candidate) -> list[str]:
        """Returns the knobs that meet a length, unless a listed config has the same values for all of them."""

        def is_listed(names: list[str]) -> bool:
            configs = (config.kwargs for config in self._launch.kernel.configs)
            return not names or any(all(each.get(name) == candidate[name] for name in names) for each in configs)

        names = [name for name in self._knobs if name in candidate]
        if not names or is_listed(names) or not _has_integers(self._launch) or not self._flow:
            return []
        names = [name for name in names if self._of(name).meets_a_length]
        return [] if is_listed(names) else names

    def _of(self, name: str) -> "_TileHazards":
        if name not in self._by_constant:
            assert self._flow
            launch, flow = self._launch, self._flow
            self._by_constant[name] = (
                _KnobHazards(launch, flow, name, self._knobs[name])
                if name in self._knobs
                else _TileHazards(launch, flow, name, [launch.constants[name]])
            )
        return self._by_constant[name]

    def _why_no_constant(self) -> str | None:
        if not any(tensor.is_floating_point() for tensor in launch_tensors(self._launch)):
            return "the launch has no float tensor, and integers cannot safely be varied"
        return why_not_copyable(self._launch, is_served=False) if self._flow else "the kernel cannot be analysed"

    def _may_pipeline(self) -> bool:
        """Tells whether a check would show a loop that loads, ahead of time, what it is about to store.

        It does not where indices or timing decide that.
        """
        launch = self._launch
        if not self._flow or launch.mentions("pointer_type"):
            return False
        may_vary = _has_integers(launch) or launch.mentions("atomic") or launch.mentions("debug_barrier")
        return not (may_vary and _updates(self._flow))


class _TileHazards:
    """Judges other values of one constant. A *length* is an integer that the kernel loads and compares tiles with."""

    def __init__(self, launch: Launch, flow: Dataflow, name: str, own: list[Any]) -> None:
        """`own` are the values that the kernel's author has given it."""
        self._launch, self._flow, self._own = launch, flow, own
        self._uses = uses = ConstantUses(launch, flow, name)
        self._blocks = [access for access in flow.accesses if uses.lanes & access.address.sources()]

    @property
    def meets_a_length(self) -> bool:
        return bool(self._uses.ends)

    def why_unsafe(self, new: Any) -> str | None:
        if any(type(value) is not int for value in (new, *self._own)):
            return None
        is_larger, is_smaller = self._is_larger(new), new < min(self._own)
        if is_larger and self._loads_beyond_a_buffer(new):
            return "a larger block has a load with no mask, which would reach beyond the program's last block"
        is_fixed = len({*self._own}) == 1  # an author who lists several values accepts what each of them gives
        if is_fixed and self._branches_on_its_floats():
            return "the kernel branches on a whole block's floats, so other blocks may skip other work"
        if not _has_integers(self._launch) or not (is_larger or is_smaller):
            return None
        if (is_fixed or self.meets_a_length) and self._uses.role.is_laid_out:
            return "data, or a count that the host passes, is laid out for it"
        if (is_fixed or is_larger) and self._updates_through_indices():
            return "a block updates places that indices select, and those may repeat within another block"
        if self.meets_a_length and (why := self._why_grid_is_short(new)):
            return why
        if is_larger and self._takes_an_integer_for_a_block():
            return "an integer that the kernel reads, such as a page's number, may not hold for a larger block"
        unstopped = [access for access in self._blocks if not self._stops_at_a_length(access)] if self._gates else []
        if any(access.is_store for access in unstopped):
            return "a store fills the last block beyond a length that the kernel reads"
        if is_larger and (unstopped or any(map(self._misses_a_length, self._gates))):
            return "a larger block has no mask to stop it at a length that the kernel reads"
        if is_larger and not self._uses.role.is_stepped and any(end.kind == "loop" for end in self._uses.ends):
            return "a loop goes over a length that the kernel reads, in steps that cannot be analysed"
        if is_smaller and self._uses.role.is_block and not self._uses.role.is_stepped:
            return "a smaller block may not cover a length that the kernel reads"
        return None

    def _is_larger(self, new: int) -> bool:
        """Tells whether a block of that size can reach across the edges of each of the author's."""
        return new > max(self._own) or (new > 0 and all(own % new for own in self._own))

    def _why_grid_is_short(self, new: int) -> str | None:
        if self._is_larger(new) and self._uses.shares_its_axis and not self._uses.role.extent:
            return "its axis of the grid counts other things too, so a part of it may not reach the longest length"
        return None

    def fits_in_one_tile(self, candidate: Candidate) -> bool:
        """Tells whether somewhere no length exceeds the tiles that it is compared with, the old ones and the new."""
        for end in self._uses.ends:
            parts = self._uses.parts(end)
            sizes = [size for each in parts & self._uses.block_sizes for size in (each.known, candidate.get(each.name))]
            longest = max((_longest(tensor) for length in _lengths(parts) for tensor in length.tensors), default=0)
            if longest <= max((size for size in sizes if type(size) is int), default=-1):
                return True
        return False

    @cached_property
    def _gates(self) -> list[Value]:
        """Returns the loops and the conditions by which a length decides which tiles are visited at all."""
        return [
            end
            for end in self._uses.ends
            if (end in self._uses.loops if end.kind == "loop" else not _has_lanes(self._uses.parts(end, loops=False)))
        ]

    def _masking_lengths(self, values: Iterable[Value]) -> set[Value]:
        """Returns the lengths that those of the values which are comparisons compare the block's positions with."""
        comparisons = (self._uses.parts(value, loops=False) for value in values if value.kind == "comparison")
        return {length for parts in comparisons if parts & self._uses.lanes for length in _lengths(parts)}

    def _stops_at_a_length(self, access: Access) -> bool:
        return bool(access.mask and self._uses.is_masked(access) and self._masking_lengths(access.mask.sources()))

    def _misses_a_length(self, gate: Value) -> bool:
        """Tells whether a loop ends at a length, or starts at one rounded down, that no mask within it knows."""
        if gate.kind != "loop":
            return False
        start, stop, _ = gate.inputs
        rounded = [value for value in start.sources() if self._uses.is_division(value)]
        needed = {length for value in (stop, *rounded) for length in _lengths(self._uses.parts(value, loops=False))}
        moving = {gate, *gate.carried}
        inside = [value for value in self._flow.values if value.kind == "comparison" and moving & value.sources()]
        masks = [access.mask for access in self._blocks if access.mask and moving & access.address.sources()]
        return bool(needed - self._masking_lengths([*inside, *(value for mask in masks for value in mask.sources())]))

    def _branches_on_its_floats(self) -> bool:
        """Tells whether the floats in a tile choose its code, as where a tile of small gradients is dropped."""
        for test, loops in self._flow.branches:
            loaded = (value for value in test.sources() if any(each.is_floating_point() for each in value.tensors))
            is_per_tile = self._uses.role.axis is not None or loops & self._uses.loops
            if is_per_tile and any(each.address and self._uses.lanes & each.address.sources() for each in loaded):
                return True
        return False

    def _takes_an_integer_for_a_block(self) -> bool:
        """Tells whether an integer is loaded once for each tile, or the compiler is promised its pattern in a tile."""
        uses = self._uses
        for value in self._flow.values:
            if value.address and not all(tensor.is_floating_point() for tensor in value.tensors):
                parts = uses.parts(value.address, loops=False)
                if parts & {uses.constant, *uses.loops} and not parts & uses.lanes:
                    return True
        promised = (hint[0] for hint in self._flow.hints if uses.constant in hint[-1].sources())
        return any(_lengths(uses.parts(value, loops=False)) for value in promised)

    def _updates_through_indices(self) -> bool:
        indices = (index for access in _updates(self._flow) for index in _lengths(access.address.sources()))
        return any(index.address and self._uses.lanes & index.address.sources() for index in indices)

    def _loads_beyond_a_buffer(self, new: int) -> bool:
        """Tells whether an unmasked load reaches further with larger blocks, on a size that they do not divide."""
        unmasked = (access for access in self._blocks if not access.is_store and not self._uses.is_masked(access))
        if not any(self._uses.lanes & access.address.sources(_unwrapped) for access in unmasked):
            return False
        compared = (self._uses.parts(value) for value in self._flow.values if value.kind == "comparison")
        limits = {each for parts in compared if parts & self._uses.lanes for each in parts - self._uses.block_sizes}
        sizes = [self._launch.named.get(each.name) for each in limits if each.kind in ("argument", "constant")]
        return any(
            all(count_tiles(size, new) * new > count_tiles(size, old) * old for old in self._own if old)
            for size in sizes
            if type(size) is int
        )


class _KnobHazards(_TileHazards):
    """Judges values of an autotuner's knob that none of its configs has. The author's own function gives the grid."""

    def why_unsafe(self, new: Any) -> str | None:
        if self._uses.lanes or type(new) is not int:
            return super().why_unsafe(new)
        if self.meets_a_length and (self._is_larger(new) or new < min(self._own)):
            return "it sizes no block, and may have to divide a length that the kernel reads"
        return None

    def _why_grid_is_short(self, new: int) -> str | None:
        axis, name, least = self._uses.role.axis, self._uses.constant.name, min(self._own)
        if axis is None or new > least:
            return None
        before, after = (grid_of(self._launch, {name: value})[axis] for value in (least, new))
        return None if after > before else "the grid does not grow, so smaller blocks may not reach the longest length"


def _has_integers(launch: Launch) -> bool:
    return not all(tensor.is_floating_point() for tensor in launch_tensors(launch))


def _has_lanes(values: Iterable[Value]) -> bool:
    return any(value.kind == "lanes" for value in values)


def _lengths(values: Iterable[Value]) -> set[Value]:
    return {value for value in values if value.is_loaded_integer}


def _longest(tensor: torch.Tensor) -> int:
    """Returns the longest of a tensor's lengths. Values that never fall are taken for offsets."""
    values = torch.cat([torch.zeros(1, dtype=torch.int64, device="cpu"), tensor.cpu().flatten().long()])
    steps = values.diff()
    return int((steps if len(steps) and steps.min() >= 0 else values).max())


def _unwrapped(value: Value) -> list[Value]:
    """Returns the operands of an address, but not those that a remainder or `tl.where` keeps in range."""
    return value.inputs if value.kind in ("sum", "product", "quotient", "choice") else []


def _updates(flow: Dataflow) -> list[Access]:
    """Returns the stores to memory that the kernel also loads from."""
    loads = (access for access in flow.accesses if not access.is_store)
    loaded = {tensor.untyped_storage() for access in loads for tensor in access.address.pointed_tensors()}
    return [
        access
        for access in flow.accesses
        if access.is_store and any(tensor.untyped_storage() in loaded for tensor in access.address.pointed_tensors())
    ]
