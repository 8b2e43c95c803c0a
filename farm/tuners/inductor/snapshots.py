"""Records the state of a model or its inputs, and puts it back in place. Nothing but tensors has to be copyable.

The state is the values of the tensors, and the contents of the containers and objects that lead to them. They must be
restored together, since a Python attribute often says what a buffer holds.
"""

import logging
import operator
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from farm.tuners.inductor.tensors import is_plain, is_same, slots_of

_NOT_STATE = (type, ModuleType, FunctionType, MethodType, logging.Logger)


class _SavedTensor:
    """Holds a tensor's values, and its memory and shape, which `resize_` or an assignment to `data` may change."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self._view = tensor, tensor.detach()
        is_weight = isinstance(tensor, torch.nn.Parameter) and tensor.is_cuda and is_plain(self._view)
        self.values = self._view.cpu() if is_weight else self._view.clone()  # a GPU may have no room for two copies

    def is_changed(self) -> bool:
        return self._has_moved() or not is_same(self.tensor, self.values)

    def restore(self) -> None:
        if self._has_moved():
            self.tensor.data = self._view
        if not is_plain(self._view):
            self.tensor.copy_(self.values)
            return
        once = tuple(slice(None) if stride else slice(1) for stride in self._view.stride())  # it may be expanded
        self._view[once] = self.values[once]

    def _has_moved(self) -> bool:
        if not is_plain(self._view):
            return False
        now, then = ((each.data_ptr(), each.dtype, each.shape, each.stride()) for each in (self.tensor, self._view))
        return now != then


class _SavedContents:
    """Holds what a dict, a list, a set or a deque contains, or what an object has in its slots."""

    def __init__(self, holder: Any) -> None:
        self._holder = holder
        self.contents = self._read()

    def is_changed(self) -> bool:
        now = self._read()
        return len(now) != len(self.contents) or not all(map(operator.is_, now, self.contents))

    def restore(self) -> None:
        holder, pairs = self._holder, zip(self.contents[::2], self.contents[1::2], strict=False)
        if isinstance(holder, dict | list | set | deque):
            holder.clear()
        if isinstance(holder, dict):
            holder.update(dict(pairs))
        elif isinstance(holder, set):
            holder.update(self.contents)
        elif isinstance(holder, list | deque):
            holder.extend(self.contents)
        else:
            for name in slots_of(holder):
                object.__delattr__(holder, name)
            for name, value in pairs:
                object.__setattr__(holder, name, value)

    def _read(self) -> list[Any]:
        """Returns the contents as a flat list, in which names or keys alternate with their values."""
        if isinstance(self._holder, list | set | deque):
            return list(self._holder)
        named = self._holder if isinstance(self._holder, dict) else slots_of(self._holder)
        return [part for pair in named.items() for part in pair]


@dataclass(frozen=True)
class Snapshot:
    """Holds saved tensors and containers, by the ids of the originals."""

    saved: dict[int, _SavedTensor | _SavedContents]

    @staticmethod
    def of(value: Any, skipping: frozenset[int] = frozenset()) -> "Snapshot":
        """Saves everything that a value leads to, except the objects whose ids are in `skipping`."""
        return Snapshot(dict(_save(value, set(skipping))))

    def changed(self) -> "Snapshot":
        """Returns the part that no longer is as it was saved."""
        return Snapshot({identity: each for identity, each in self.saved.items() if each.is_changed()})

    def without(self, identities: frozenset[int]) -> "Snapshot":
        return Snapshot({identity: each for identity, each in self.saved.items() if identity not in identities})

    def values_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the values that a tensor had. One that was not saved is taken to have kept its own."""
        saved = self.saved.get(id(tensor))
        return saved.values if isinstance(saved, _SavedTensor) else tensor

    def restore(self) -> None:
        with torch.no_grad():
            for each in self.saved.values():
                each.restore()


def _save(root: Any, seen: set[int]) -> Iterator[tuple[int, _SavedTensor | _SavedContents]]:
    pending = [root]  # not by recursion, since a traced module holds a long linked list
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, _NOT_STATE):
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            yield id(value), _SavedTensor(value)
            continue
        if isinstance(value, tuple):
            pending += value
        elif isinstance(value, dict | list | set | deque) or slots_of(value):
            yield id(value), (saved := _SavedContents(value))
            pending += saved.contents
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            pending.append(attributes)
