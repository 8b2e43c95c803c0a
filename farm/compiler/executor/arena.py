"""Plans the memory of a call's intermediate results once, so that every call can reuse it, whatever its sizes."""

import math
from collections.abc import Hashable, Mapping, Sequence

import torch

from farm.compiler.executor.memory import mapped
from farm.compiler.graph.sizes import SymbolValues, resolved, typical
from farm.compiler.tir.build import ALIGNMENT, Layout

_GROWTH = 1.25  # at least, so that a length that rises by one in each call seldom needs new memory


class ArenaPlan:
    """Assigns buffers to blocks of memory. Buffers whose lifetimes do not overlap may share a block."""

    def __init__(self, lifetimes: Sequence[tuple[Mapping[Hashable, Layout], Sequence[Hashable]]]) -> None:
        """Plans from `lifetimes`: for each step in order, the buffers that it writes and those that it reads last."""
        self.blocks: list[set[int]] = []  # the sizes in bytes that each must hold, some perhaps known only at run time
        self.places: dict[Hashable, tuple[int, torch.dtype]] = {}
        free: list[int] = []
        for written, released in lifetimes:
            for key, layout in written.items():
                self.places[key] = (self._take(free, math.prod(layout.shape) * layout.dtype.itemsize), layout.dtype)
            free += [self.places[key][0] for key in released if key in self.places]

    def _take(self, free: list[int], size: int) -> int:
        """Takes a block for `size` bytes out of `free`, or adds a new one if none is free.

        It prefers the tightest fit, and then the block that has to grow least. Among equals it takes the one that was
        freed last, which is the likeliest to be in cache.
        """

        def misfit(block: int) -> tuple[bool, int]:
            spare = max(map(typical, self.blocks[block])) - typical(size)
            return spare < 0, abs(spare)

        if not free:
            self.blocks.append({size})
            return len(self.blocks) - 1
        block = min(reversed(free), key=misfit)
        free.remove(block)
        self.blocks[block].add(size)
        return block


class Arena:
    """Holds the memory of one plan, which grows to what the largest call so far has needed."""

    def __init__(self, plan: ArenaPlan, device: torch.device) -> None:
        self._plan, self._device = plan, device
        self._blocks = [torch.empty(0, dtype=torch.uint8, device=device) for _ in plan.blocks]
        self._fitted: SymbolValues | None = None
        self.buffers: dict[Hashable, torch.Tensor] = {}  # each is flat, and may be longer than its node
        self.moves = 0  # how often the buffers have been given other memory

    def fit(self, symbols: SymbolValues) -> None:
        """Makes the buffers large enough for a call with these sizes."""
        if symbols == self._fitted:
            return
        needed = [max(resolved(list(sizes), symbols)) for sizes in self._plan.blocks]
        short = [number for number, size in enumerate(needed) if size > len(self._blocks[number])]
        if short or not self.buffers:
            self._fitted, self.buffers = None, {}
            self.moves += 1
            for number in short:
                size = max(needed[number], int(_GROWTH * len(self._blocks[number])))
                self._blocks[number] = mapped((size + -size % ALIGNMENT,), torch.uint8, self._device)
            views = {place: self._blocks[place[0]].view(place[1]) for place in set(self._plan.places.values())}
            self.buffers = {key: views[place] for key, place in self._plan.places.items()}
        self._fitted = symbols
