"""Finds, compares, changes and moves the tensors in a model's inputs and outputs, whatever objects hold them."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from types import MemberDescriptorType, ModuleType
from typing import Any

import torch


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Lists the tensors in a value, in an order that depends on its structure alone.

    It looks inside plain objects too, such as a decoder's cache, but not inside modules.
    """
    return list(_walk(value, set()))


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Returns a copy of a value, with `change` applied to each tensor. What holds no tensor is shared, not copied.

    A tensor that appears twice is still one tensor in the copy, since torch.compile traces another graph for two.
    """
    copies: dict[int, Any] = {}
    objects = []  # they are copied attribute by attribute, since their classes may refuse to be copied

    def plan(part: Any) -> None:
        if id(part) in copies:
            return
        if isinstance(part, torch.Tensor):
            copies[id(part)] = change(part)
        elif not tensors_in(part):
            copies[id(part)] = part
        else:
            if not isinstance(part, Mapping | tuple | list):
                kind: Any = type(part)
                copies[id(part)] = kind.__new__(kind)
                objects.append(part)
            for each in _parts(part, set()):
                plan(each)

    plan(value)
    for original in objects:
        for name, part in (getattr(original, "__dict__", {}) | slots_of(original)).items():
            object.__setattr__(copies[id(original)], name, copy.deepcopy(part, copies))
    return copy.deepcopy(value, copies)


def slots_of(value: Any) -> dict[str, Any]:
    """Returns the attributes that an object has in `__slots__`."""
    classes = (kind for kind in type(value).__mro__ if "__slots__" in vars(kind))
    names = (name for kind in classes for name, each in vars(kind).items() if isinstance(each, MemberDescriptorType))
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def is_plain(tensor: torch.Tensor) -> bool:
    """Says whether a tensor is ordinary strided memory, and not sparse, quantised, nested or of a subclass."""
    is_strided = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_strided and type(tensor) in (torch.Tensor, torch.nn.Parameter)


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns ordinary tensors that hold a tensor's content. For a sparse one, those are its indices and values."""
    tensor = tensor.detach()
    if hasattr(tensor, "__tensor_flatten__"):
        return [part for name in tensor.__tensor_flatten__()[0] for part in plain_parts(getattr(tensor, name))]
    if tensor.is_meta:
        return []
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.layout in (torch.strided, torch._mkldnn):
        return [tensor.to_dense()]
    entries = tensor.to_sparse_coo().coalesce()
    return [entries.indices(), entries.values()]


def is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Compares the content of two tensors exactly, and takes NaN as equal to NaN."""
    if one is other:
        return True
    ours, theirs = plain_parts(one), plain_parts(other)
    if [(each.dtype, each.shape) for each in ours] != [(each.dtype, each.shape) for each in theirs]:
        return False
    return all(torch.equal(_bytes(a), _bytes(b).to(a.device)) for a, b in zip(ours, theirs, strict=True))


def moved(value: Any, device: str, gradients: bool = False) -> Any:
    """Copies a value's tensors to a device, keeping their strides and shared memory. `Tensor.to` would pack a slice.

    With `gradients`, the copy of a tensor that requires a gradient does so too.
    """
    copies: dict[int, torch.Tensor] = {}

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type == device or not is_plain(tensor) or tensor.is_conj():
            return tensor.detach().to(device)
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in copies:
            copies[storage.data_ptr()] = tensor.new_empty(0, dtype=torch.uint8).set_(storage).to(device)
        memory = copies[storage.data_ptr()].untyped_storage()
        return tensor.new_empty(0, device=device).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())

    return map_tensors(lambda tensor: move(tensor).requires_grad_(gradients and tensor.requires_grad), value)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    packed = tensor.resolve_conj().resolve_neg().contiguous()
    return packed.as_strided([packed.numel()], [1]).view(torch.uint8)


def _walk(value: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    else:
        for part in _parts(value, seen):
            yield from _walk(part, seen)


def _parts(value: Any, seen: set[int]) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, tuple | list):
        return value
    if id(value) in seen or isinstance(value, type | ModuleType | torch.nn.Module):
        return ()
    seen.add(id(value))  # objects may point back at their holders
    if is_dataclass(value):
        return [getattr(value, each.name, None) for each in fields(value)]
    return [part for _, part in sorted((getattr(value, "__dict__", {}) | slots_of(value)).items())]
