"""Says which launches of a task are alike, so that a check of a config on one of them holds for the others.

A launch's signature is all of it but its tensors' contents and addresses: each scalar, each tensor's dtype, shape,
strides, alignment and overlap with the others, and the grid. Finals store the digests of the signatures that they
were checked on. If a digest changes, widened winners are no longer known to be checked on any launch.
"""

import dataclasses
from collections.abc import Hashable
from itertools import compress
from typing import Any

from triton.runtime.autotuner import Heuristics

from farm.canonical import digest_of_text
from farm.runtime.triton.fingerprint import describe, layers
from farm.runtime.triton.intercept import Arguments, Keywords
from farm.runtime.triton.launch import Launch, constexprs

Signature = tuple[Any, ...]

_ALIGNMENT = 16  # Triton compiles another binary for a pointer that is not a multiple of this
_PLAIN = frozenset({int, float, bool, str, type(None)})
_NOT_ARGUMENTS = frozenset({"grid", "warmup"})


class _CallPattern:
    """Says which values of a call are scalars and which tensors, for all calls with the same types and keywords."""

    def __init__(self, args: Arguments, kwargs: Keywords) -> None:
        values, counts = (*args, *kwargs.values()), [True] * len(args) + [key not in _NOT_ARGUMENTS for key in kwargs]
        pairs = [*zip(values, counts, strict=True)]
        self.is_scalar = [count and (type(v) in _PLAIN or type(v).__name__ == "dtype") for v, count in pairs]
        self.is_tensor = [count and hasattr(v, "storage_offset") for v, count in pairs]
        self.is_simple = sum(self.is_scalar) + sum(self.is_tensor) == sum(counts)


class Signer:
    """Computes the signatures of one kernel's launches, and quicker keys for recognising them."""

    def __init__(self, launch: Launch) -> None:
        self._names = launch.kernel.arg_names
        self._defaults = constexprs(launch.function)
        self._knobs = launch.kernel.configs[0].all_kwargs() if launch.autotuned else {}
        heuristics = (layer for layer in layers(launch.kernel) if isinstance(layer, Heuristics))
        self._rules = [rule for layer in heuristics for rule in layer.values.items()]
        self._patterns: dict[tuple[Any, ...], _CallPattern] = {}

    def __call__(self, args: Arguments, kwargs: Keywords) -> Signature:
        storages: dict[Any, tuple[int, int]] = {}
        grid = kwargs.get("grid")
        return (
            *[(type(v), v) if type(v) in _PLAIN else _layout(v, storages) for v in args],
            *[(name, _layout(v, storages)) for name, v in kwargs.items() if name not in _NOT_ARGUMENTS],
            self._sizes(grid, args, kwargs),
        )

    def key(self, args: Arguments, kwargs: Keywords) -> Hashable:
        """Returns a value that is equal only for launches with one signature, and is mostly quicker to get."""
        return self.exact_key(args, kwargs) or self(args, kwargs)

    def exact_key(self, args: Arguments, kwargs: Keywords) -> Hashable | None:
        """Returns a value that is equal only for launches with one signature, one task and one binary.

        Returns None unless all arguments are scalars, dtypes or tensors, since a signature only describes other
        objects. It runs at every launch of a widened winner, so its loops are left to C wherever they can be.
        """
        values = (*args, *kwargs.values())
        types = (*map(type, values), *kwargs)
        pattern = self._patterns.get(types) or self._patterns.setdefault(types, _CallPattern(args, kwargs))
        if not pattern.is_simple:
            return None
        tensors = [*compress(values, pattern.is_tensor)]
        if len({each.untyped_storage() for each in tensors}) == len(tensors):
            layouts = [(each.dtype, each.shape, each.stride(), each.data_ptr() % _ALIGNMENT) for each in tensors]
        else:
            storages: dict[Any, tuple[int, int]] = {}
            layouts = [_layout(each, storages) for each in tensors]
        return pattern, self._sizes(kwargs.get("grid"), args, kwargs), *compress(values, pattern.is_scalar), *layouts

    def _sizes(self, grid: Any, args: Arguments, kwargs: Keywords) -> tuple[int, ...] | None:
        """Returns the grid under the kernel's first config, since a grid function may read sizes that no argument has.

        Returns None for a function that works only inside a launch, or only on other configs.
        """
        try:
            if callable(grid):
                meta = {**self._defaults, **dict(zip(self._names, args)), **kwargs, **self._knobs}  # noqa: B905
                for name, rule in self._rules:
                    meta[name] = rule(meta)
                grid = grid(meta)
            return tuple(map(int, grid))
        except Exception:
            return None


def knows_grid(signature: Signature) -> bool:
    """Tells whether launches with this signature are known to have the same grid."""
    return signature[-1] is not None


def signature_digest(signature: Signature) -> str:
    return digest_of_text(repr(signature))[:16]


def launch_digest(launch: Launch) -> str:
    """Returns the digest of a launch's signature."""
    return signature_digest(Signer(launch)(launch.args, launch.kwargs))


def _layout(value: Any, storages: dict[Any, tuple[int, int]]) -> Any:
    """Describes one argument. `storages` has the index and the first tensor's address of each storage seen so far."""
    if type(value) in _PLAIN:
        return type(value), value  # 1, 1.0 and True are equal, but compile differently
    if hasattr(value, "storage_offset"):
        address = value.data_ptr()
        index, first = storages.setdefault(value.untyped_storage(), (len(storages), address))
        return value.dtype, value.shape, value.stride(), address % _ALIGNMENT, index, address - first
    if isinstance(value, tuple | list):
        return tuple(_layout(item, storages) for item in value)
    if hasattr(value, "block_shape") and dataclasses.is_dataclass(value):  # a tensor descriptor
        return tuple(_layout(getattr(value, field.name), storages) for field in dataclasses.fields(value))
    if hasattr(value, "data_ptr"):
        from farm.runtime.triton.tensors import pointed_tensor  # it imports torch

        if (tensor := pointed_tensor(value)) is not None:
            return _layout(tensor, storages)
        # Nothing is known of another library's array, so its address keeps it from being like any other.
        return str(value.dtype), _layout(value.base, storages) if hasattr(value, "base") else value.data_ptr()
    return repr(describe(value))
