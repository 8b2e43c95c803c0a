"""Memory for weights and arenas."""

import math
import mmap
from contextlib import suppress

import torch

_HUGE_PAGE = 2**21


def mapped(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """On a CPU a large one gets huge pages of its own: kernels stream faster, and malloc's heap is left no holes."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGE:
        return torch.empty(shape, dtype=dtype, device=device)
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    padded = torch.frombuffer(region, dtype=torch.uint8)
    start = -padded.data_ptr() % _HUGE_PAGE
    with suppress(OSError):  # a kernel may be built without them
        region.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return padded[start : start + size].view(dtype).view(shape)
