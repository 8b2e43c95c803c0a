"""Allocates the memory of prepared weights and arenas."""

import math
import mmap
from contextlib import suppress

import torch

_HUGE_PAGE = 2**21


def mapped(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Returns an uninitialised tensor. On a CPU, a large one gets a mapping of its own, in huge pages.

    Kernels stream through those faster, and freeing them leaves no holes in malloc's heap.
    """
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGE:
        return torch.empty(shape, dtype=dtype, device=device)
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    padded = torch.frombuffer(region, dtype=torch.uint8)
    start = -padded.data_ptr() % _HUGE_PAGE
    with suppress(OSError):  # Linux may be built without huge pages
        region.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return padded[start : start + size].view(dtype).view(shape)
