"""Plans the memory of a call's intermediate results once, so that every call can reuse it."""

import math
from collections.abc import Hashable, Mapping, Sequence

import torch

from farm.compiler.executor.memory import mapped
from farm.compiler.tir.build import Layout


class ArenaPlan:
    """Assigns buffers to blocks of memory. Buffers whose lifetimes do not overlap may share a block."""

    def __init__(self, lifetimes: Sequence[tuple[Mapping[Hashable, Layout], Sequence[Hashable]]]) -> None:
        """Plans from `lifetimes`: for each step in order, the buffers that it writes and those that it reads last."""
        self._sizes: list[int] = []
        self._places: dict[Hashable, tuple[int, Layout]] = {}
        free: list[int] = []
        for written, released in lifetimes:
            for key, layout in written.items():
                self._places[key] = (self._take(free, _bytes(layout)), layout)
            free += [self._places[key][0] for key in released if key in self._places]

    def _take(self, free: list[int], size: int) -> int:
        """Takes a block for `size` bytes out of `free`, or adds a new one if none is free.

        It prefers the tightest fit, and then the block that has to grow least. Among equals it takes the one that was
        freed last, which is the likeliest to be in cache.
        """
        if not free:
            self._sizes.append(size)
            return len(self._sizes) - 1
        block = min(reversed(free), key=lambda block: (self._sizes[block] < size, abs(self._sizes[block] - size)))
        free.remove(block)
        self._sizes[block] = max(self._sizes[block], size)
        return block

    def allocate(self, device: torch.device) -> dict[Hashable, torch.Tensor]:
        """Allocates a new arena, and returns each buffer as a view of its block."""
        blocks = [mapped((size,), torch.uint8, device) for size in self._sizes]
        return {
            key: blocks[block][: _bytes(layout)].view(layout.dtype).view(layout.shape)
            for key, (block, layout) in self._places.items()
        }


def _bytes(layout: Layout) -> int:
    return math.prod(layout.shape) * int(layout.dtype.itemsize)
