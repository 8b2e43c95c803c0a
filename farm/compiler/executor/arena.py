"""Memory for a call's intermediate results, planned once and used again by every call."""

import math
from collections.abc import Hashable, Mapping, Sequence

import torch

from farm.compiler.executor.memory import mapped
from farm.compiler.tir.build import Layout


class ArenaPlan:
    def __init__(self, lifetimes: Sequence[tuple[Mapping[Hashable, Layout], Sequence[Hashable]]]) -> None:
        """For each step, the buffers that it writes and those that it is the last to read."""
        self._sizes: list[int] = []
        self._places: dict[Hashable, tuple[int, Layout]] = {}
        free: list[int] = []
        for born, dead in lifetimes:
            for key, layout in born.items():
                self._places[key] = (self._take(free, _bytes(layout)), layout)
            free += [self._places[key][0] for key in dead if key in self._places]

    def _take(self, free: list[int], size: int) -> int:
        """The tightest fit, else the block that has to grow least; of equals, the one likeliest to be in cache."""
        if not free:
            self._sizes.append(size)
            return len(self._sizes) - 1
        block = min(reversed(free), key=lambda block: (self._sizes[block] < size, abs(self._sizes[block] - size)))
        free.remove(block)
        self._sizes[block] = max(self._sizes[block], size)
        return block

    def allocate(self, device: torch.device) -> dict[Hashable, torch.Tensor]:
        blocks = [mapped((size,), torch.uint8, device) for size in self._sizes]
        return {
            key: blocks[block][: _bytes(layout)].view(layout.dtype).view(layout.shape)
            for key, (block, layout) in self._places.items()
        }


def _bytes(layout: Layout) -> int:
    return math.prod(layout.shape) * int(layout.dtype.itemsize)
