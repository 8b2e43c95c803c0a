"""Allocates the memory of prepared weights and arenas, and reads that of the originals without seeming to write."""

import math
import mmap
from collections.abc import Callable
from contextlib import suppress

import torch

_HUGE_PAGE = 2**21

# Returns where a tensor's storage starts. PyTorch counts `data_ptr` as a write, and its private function as none.
storage_address: Callable[[torch.Tensor], int] = getattr(
    torch._C, "_data_address", lambda tensor: tensor.untyped_storage().data_ptr()
)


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


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a view of the tensor through a storage that does not own the memory, and is valid only while that stays.

    TVM takes a writable pointer to each argument, which PyTorch counts as a write to the argument's storage. Where
    PyTorch cannot make such a view, the result is an ordinary one.
    """
    construct = getattr(torch._C, "_construct_storage_from_data_pointer", None)
    address = storage_address(tensor)
    if not construct or not address or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
        return tensor.detach()
    storage = construct(address, tensor.device, tensor.untyped_storage().nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
