"""Finds, changes and moves the tensors in a model's inputs and outputs, whatever objects hold them."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from types import ModuleType
from typing import Any

import torch


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Lists the tensors in a value, in an order that depends on its structure alone.

    It looks inside plain objects too, such as a decoder's cache, but not inside modules.
    """
    return list(_walk(value, set()))


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Returns a deep copy of a value, with `change` applied to each tensor.

    A tensor that appears twice is still one tensor in the copy, since torch.compile traces another graph for two.
    """
    tensors = {id(tensor): tensor for tensor in tensors_in(value)}
    return copy.deepcopy(value, {identity: change(tensor) for identity, tensor in tensors.items()})


def moved(value: Any, device: str) -> Any:
    """Copies a value's tensors to a device, keeping their strides and shared memory. `Tensor.to` would pack a slice."""
    copies: dict[int, torch.Tensor] = {}

    def move(tensor: torch.Tensor) -> torch.Tensor:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_conj()
        if tensor.device.type == device or not is_plain:
            return tensor.detach().to(device)
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in copies:
            copies[storage.data_ptr()] = tensor.new_empty(0, dtype=torch.uint8).set_(storage).to(device)
        memory = copies[storage.data_ptr()].untyped_storage()
        return tensor.new_empty(0, device=device).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())

    return map_tensors(move, value)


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
    return [part for _, part in sorted(getattr(value, "__dict__", {}).items())]
