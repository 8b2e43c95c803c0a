"""A launch's arguments as JSON and back, with their dtypes, strides, alignment and aliasing."""

import dataclasses
import importlib
import math
from collections import namedtuple
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import triton.language as tl
from triton.runtime.jit import TensorWrapper

from farm.canonical import Json
from farm.errors import FarmError

ALIGNMENT = 16  # Triton compiles another binary for a pointer that is not a multiple of this


class UnreplayableError(FarmError):
    """The message says why another process could not repeat a launch."""


def is_descriptor(value: Any) -> bool:
    return type(value).__name__ == "TensorDescriptor" and dataclasses.is_dataclass(value)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, TensorWrapper) or is_descriptor(value):
        yield value.base
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, TensorWrapper):
        return TensorWrapper(change(value.base), value.dtype)
    if is_descriptor(value):
        return dataclasses.replace(value, base=change(value.base))
    if isinstance(value, tuple | list) and any(True for _ in tensors_in(value)):
        return getattr(value, "_make", type(value))(map_tensors(item, change) for item in value)
    return value


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def view_into(buffer: torch.Tensor, offset: int, dtype: torch.dtype, shape: Any, strides: Any) -> torch.Tensor:
    """`offset` counts bytes from the start of the buffer's storage."""
    empty = torch.empty(0, dtype=dtype, device=buffer.device)
    return empty.set_(buffer.untyped_storage(), offset // dtype.itemsize, shape, strides)


@dataclasses.dataclass
class Buffer:
    """A storage, and the part of it that the arguments cover."""

    storage: torch.UntypedStorage
    start: int
    end: int
    views: list[Json]

    def window(self, whole: bool) -> tuple[int, int]:
        """Starts at an aligned address, which may lie before the storage."""
        start, end = (0, self.storage.nbytes()) if whole else (self.start, self.end)
        return start - (self.storage.data_ptr() + start) % ALIGNMENT, end


class Encoder:
    """`other` encodes the values that are not plain data, or raises UnreplayableError."""

    def __init__(self, other: Callable[[Any], Json]) -> None:
        self._other = other
        self.buffers: list[Buffer] = []

    def encode(self, value: Any) -> Any:
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            value = value.tolist()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, tuple | list):
            items = [self.encode(item) for item in value]
            return items if isinstance(value, list) else {"tuple": items, "fields": getattr(value, "_fields", None)}
        if isinstance(value, tl.constexpr):
            return {"constexpr": self.encode(value.value)}
        if type(value) is tl.dtype:
            return {"triton_dtype": value.name}
        if isinstance(value, torch.dtype):
            return {"module": "torch", "attribute": str(value).removeprefix("torch.")}
        if isinstance(value, TensorWrapper):
            return {"reinterpret": self.encode(value.base), "as": self.encode(value.dtype)}
        if is_descriptor(value):
            fields = {field.name: self.encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
            return {"descriptor": fields, "from": type(value).__module__}
        return self._other(value)

    def layout(self, whole: bool = True) -> list[tuple[int, int]]:
        """Fixes each buffer's window, and the offsets of the encoded tensors in it."""
        windows = [buffer.window(whole) for buffer in self.buffers]
        for buffer, (start, _) in zip(self.buffers, windows, strict=True):
            for view in buffer.views:
                view["offset"] -= start
        return windows

    def _tensor(self, tensor: torch.Tensor) -> Json:
        storage, size = tensor.untyped_storage(), tensor.element_size()
        start = tensor.storage_offset() * size
        last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
        end = start + (last + 1) * size if tensor.numel() else start
        index = next((i for i, known in enumerate(self.buffers) if known.storage is storage), len(self.buffers))
        if index == len(self.buffers):
            self.buffers.append(Buffer(storage, start, end, []))
        buffer = self.buffers[index]
        buffer.start, buffer.end = min(buffer.start, start), max(buffer.end, end)
        dtype = str(tensor.dtype).removeprefix("torch.")
        view = {
            "buffer": index,
            "offset": start,
            "dtype": dtype,
            "shape": [*tensor.shape],
            "strides": [*tensor.stride()],
        }
        buffer.views.append(view)
        return view


def decode(value: Any, buffers: Sequence[torch.Tensor], other: Callable[[Json], Any]) -> Any:
    def again(inner: Any) -> Any:
        return decode(inner, buffers, other)

    match value:
        case list():
            return [again(item) for item in value]
        case {"float": text}:
            return float(text)
        case {"buffer": index, "offset": offset, "dtype": dtype, "shape": shape, "strides": strides}:
            return view_into(buffers[index], offset, getattr(torch, dtype), shape, strides)
        case {"tuple": items, "fields": fields}:
            return namedtuple("Fields", fields)(*again(items)) if fields else tuple(again(items))
        case {"constexpr": inner}:
            return tl.constexpr(again(inner))
        case {"triton_dtype": name}:
            return tl.dtype(name)
        case {"module": module, "attribute": name}:
            return getattr(importlib.import_module(module), name) if name else importlib.import_module(module)
        case {"reinterpret": base, "as": dtype}:
            return TensorWrapper(again(base), again(dtype))
        case {"descriptor": fields, "from": module}:
            return importlib.import_module(module).TensorDescriptor(**{name: again(v) for name, v in fields.items()})
        case dict():
            return other(value)
    return value


def stand_in_buffers(sizes: Sequence[int]) -> list[torch.Tensor]:
    """They hold no memory, and Triton compiles the same binary for them."""
    return [torch.empty(size, dtype=torch.uint8, device="meta") for size in sizes]
