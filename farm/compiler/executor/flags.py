"""Sets and reads PyTorch's private copy-on-write flag, which it clears when it hands out a storage's writable pointer.

CUDA's kernels for lists of tensors, such as fused optimisers and the `_foreach` operators, write through read-only
pointers. And its allocator ignores `record_stream` for flagged memory. So those operators are made to clear the flag.

PyTorch 2.13 does not clear the flag when it moves a storage to resize it, and then refuses every write to that storage.
Where a trial shows that fault, the methods that resize are wrapped so that they clear the flag first.
"""

import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial, wraps
from typing import Any
from weakref import ref

import torch

from farm.compiler.executor import replays
from farm.compiler.executor.memory import borrowed, storage_address

_times_set = 0


@cache
def can_flag(device: torch.device) -> bool:
    """Says whether this PyTorch's private functions do what this module needs, by trying them."""
    try:
        tensor = torch.zeros(4, device=device)
        address = tensor.data_ptr()
        torch._lazy_clone(tensor)
        survives = storage_address(tensor) == address and borrowed(tensor).data_ptr() == address
        is_set = survives and holders(tensor) > 0 and is_flagged(tensor)
        tensor.data.add_(1)
        return bool(is_set and not is_flagged(tensor) and tensor.data_ptr() == address)
    except (AttributeError, RuntimeError, TypeError):
        return False


def set_flag(tensor: torch.Tensor) -> None:
    """Flags the tensor's storage. Raises RuntimeError if its memory is not of a kind that PyTorch can flag."""
    if tensor.is_cuda:
        _wrap_cuda_kernels()
        replays.start_counting()
    if _resizing_keeps_flag():
        _wrap_tensor_methods()
        storage = tensor.untyped_storage()
        vars(storage)["resize_"] = partial(_clear_flag_and_resize, ref(storage))
    global _times_set
    _times_set += 1
    torch._lazy_clone(tensor.detach())


def times_set() -> int:
    """Counts the calls of `set_flag`. While that stays, a storage that is still flagged has not been written."""
    return _times_set


def are_flagged(tensors: Iterable[torch.Tensor]) -> list[bool]:
    is_flagged = getattr(torch._C, "_is_cow_tensor", lambda _: False)
    return list(map(is_flagged, tensors))


def is_flagged(tensor: torch.Tensor) -> bool:
    return bool(torch._C._is_cow_tensor(tensor))


def holders(tensor: torch.Tensor) -> int:
    """Counts the references to the tensor and its storage. Another library's array holds one, as through DLPack."""
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) + tensor._use_count())


def list_writers() -> list[torch.FunctionSchema]:
    """Returns the schemas of ATen's operators that write to a list of tensors."""
    schemas = (each for each in torch._C._jit_get_all_schemas() if each.name.startswith("aten::") and each.is_mutable)
    return [each for each in schemas if any(x.is_write and str(x.type) == "List[Tensor]" for x in each.arguments)]


def clear_flags_before(schemas: Iterable[torch.FunctionSchema], library: torch.library.Library, device: str) -> None:
    """Has those operators that have a kernel for the device, such as "CUDA", clear the flags of what they write."""

    def clear_and_call(kernel: Any, written: dict[int, str], keys: Any, *args: Any, **kwargs: Any) -> Any:
        for value in (args[n] if n < len(args) else kwargs[name] for n, name in written.items()):
            for tensor in value if isinstance(value, list) else [value]:
                tensor.data_ptr()
        return kernel.call_boxed(keys, *args, **kwargs)

    registered = set(torch._C._dispatch_get_registrations_for_dispatch_key(device))
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for schema in schemas:
            if (name := f"{schema.name}.{schema.overload_name}".rstrip(".")) in registered:
                written = {n: x.name for n, x in enumerate(schema.arguments) if x.is_write}
                call = partial(clear_and_call, torch.library.get_kernel(name, device), written)
                library.impl(name, call, device, with_keyset=True, allow_override=True)


@cache
def _wrap_cuda_kernels() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    clear_flags_before([*list_writers(), torch.ops.aten.record_stream.default._schema], library, "CUDA")
    return library  # the registrations last as long as it does


@cache
def _resizing_keeps_flag() -> bool:
    tensor = torch.zeros(4, device="cpu")
    torch._lazy_clone(tensor)
    try:
        tensor.resize_(8).zero_()
    except RuntimeError:
        return True
    return False


@cache
def _wrap_tensor_methods() -> None:
    """Wraps them on the class, since a weight may be resized through any alias, such as its `.data`."""
    for name in ("resize_", "resize_as_"):
        # Dynamo ends its graph at these methods in any case, and would warn of the wrapper's private call.
        setattr(torch.Tensor, name, torch._disable_dynamo(_clearing_flag(getattr(torch.Tensor, name))))


def _clearing_flag(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        with suppress(AttributeError, RuntimeError):  # a sparse or a traced tensor has no memory to flag
            if is_flagged(tensor):
                tensor.data_ptr()
        return method(tensor, *args, **kwargs)

    return call


def _clear_flag_and_resize(reference: ref, size: int) -> torch.UntypedStorage:
    storage = reference()
    assert storage is not None
    storage.data_ptr()
    return torch.UntypedStorage.resize_(storage, size)
