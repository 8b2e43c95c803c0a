"""Memory for weights and arenas."""

import ctypes
import math
import mmap
from contextlib import suppress
from pathlib import Path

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


def release_compiler() -> None:
    """Takes the 100 MB of TVM's and LLVM's code out of the resident set. It is paged in again if it is needed."""
    libc = ctypes.CDLL(None)
    for mapping in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions, *_, file = mapping.split()
        if permissions == "r-xp" and file.endswith("/libtvm_compiler.so"):  # never written, so nothing is lost
            start, end = (int(address, 16) for address in addresses.split("-"))
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
