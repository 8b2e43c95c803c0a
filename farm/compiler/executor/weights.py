"""Prepares weights for kernels once, and again when they change.

Preparing means folding, transforming, aligning and packing. `farm.load` and the backend both keep the results in a
`WeightCache`, and `changes.py` tells it when a weight's contents have changed.
"""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch

from farm.compiler.executor.changes import Round, Watch
from farm.compiler.executor.memory import mapped
from farm.compiler.executor.survey import Revisions, Survey
from farm.compiler.executor.tensor_fields import places_and_states
from farm.compiler.graph.nodes import Node, Shape, UntraceableError, ancestry, map_views
from farm.compiler.tir.build import ALIGNMENT, Packer, usable

T = TypeVar("T")

_refresh_count = 0


def refresh() -> None:
    """Makes compiled models and loaded kernels prepare their weights again at their next call.

    They notice changes by themselves, except those that other code makes through an address that it has kept.
    """
    global _refresh_count
    _refresh_count += 1


def refresh_count() -> int:
    return _refresh_count


class _Entry(NamedTuple):
    """Holds a cached value, and what shows whether it is still valid."""

    value: Any
    revisions: Revisions
    survey: Survey
    state: Any
    storages: list[weakref.ref]  # whose callbacks drop the entry, and run only while these references are alive


class WeightCache:
    """Remembers what was prepared from some weights, until one of them changes, moves or is freed.

    It holds no reference to a weight. A cached value must hold none either, or that weight would never be freed.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}

    def get(self, weights: Sequence[torch.Tensor], prepare: Callable[[], T], *, purpose: Hashable = None) -> T:
        """Returns what `prepare` last made of these weights, and calls it first if that is missing or out of date.

        `purpose` tells apart several values that are prepared from the same weights.
        """

        def observe_and_prepare() -> tuple[T, Revisions]:
            revisions = revisions_of(weights)
            return prepare(), revisions

        return self.get_with_revisions(weights, observe_and_prepare, purpose)[0]

    def get_with_revisions(
        self, weights: Sequence[torch.Tensor], prepare: Callable[[], tuple[T, Revisions]], purpose: Hashable = None
    ) -> tuple[T, Revisions]:
        """Does the same for a `prepare` that says which of the weights it has read. The others need only stay put."""
        with Round() as now:
            key, state = self._key_and_state(weights, purpose)
            entry = self._entries.get(key)
            if entry and entry.state == state and entry.survey.is_current(weights, now):
                return entry.value, entry.revisions
            storages = list(map(torch.Tensor.untyped_storage, weights))
            key, state = self._key_and_state(weights, purpose)  # again, now that the storages cannot be freed
            value, revisions = prepare()
            survey = Survey(revisions, weights)
            self._entries[key] = _Entry(value, revisions, survey, state, self._drop_with(storages, key))
            return value, revisions

    def peek(self, weights: Sequence[torch.Tensor]) -> Any:
        """Returns what was last made of these weights, however old, or None."""
        with Round():
            entry = self._entries.get(self._key_and_state(weights, None)[0])
        return entry.value if entry else None

    def clear(self) -> None:
        self._entries.clear()

    def _key_and_state(self, weights: Sequence[torch.Tensor], purpose: Hashable) -> tuple[Hashable, Any]:
        # A version goes up after a write, so it also shows one that another thread was making during the last check.
        places, states = places_and_states(weights)
        return (purpose, places), (_refresh_count, states)

    def _drop_with(self, storages: Sequence[torch.UntypedStorage], key: Hashable) -> list[weakref.ref]:
        """Drops the entry when one of the storages is freed, before another can take its place."""
        cache = weakref.ref(self)

        def forget(_: object) -> None:
            if alive := cache():
                alive._entries.pop(key, None)

        return [weakref.ref(storage, forget) for storage in storages]


def revisions_of(weights: Sequence[torch.Tensor]) -> Revisions:
    """Starts to watch the weights' contents, and returns their revisions. Call it before reading them."""
    with Round() as now:
        return {(watch := Watch.of(x, now)): watch.revision(x, now) for x in weights}


def is_being_captured() -> bool:
    """Says whether the caller is capturing a CUDA graph, in which case weights must be prepared within that graph.

    Nothing runs during a capture, so what is prepared then cannot be cached. And no check runs before a replay, so
    what was cached earlier may be out of date by then, or freed.
    """
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@dataclass(frozen=True)
class Weight:
    """Describes a tensor that a graph computes from weights and constants alone, and so can prepare ahead of time."""

    node: Node
    shape: Shape | None = None  # in which a TVM kernel takes it, or None if PyTorch reads it
    packer: Packer | None = None

    @cached_property
    def ancestors(self) -> list[Node]:
        return ancestry([self.node])

    @cached_property
    def sources(self) -> list[Node]:
        """Returns the graph's inputs that it is computed from."""
        return [node for node in self.ancestors if node.kind == "input"]

    @cached_property
    def recipe(self) -> Hashable:
        """Returns a key that is equal for weights that are computed in the same way, in whichever graph."""
        number = {node: n for n, node in enumerate(self.ancestors)}

        def described(node: Node) -> Hashable:
            args = map_views(
                (node.args, *node.kwargs.items()), lambda v: (number[v.node], v.shape, v.strides, v.offset)
            )
            return node.function, repr(args), node.shape, node.dtype, node.order

        return tuple(map(described, self.ancestors)), self.shape, self.packer and self.packer.key

    def compute(self, sources: Mapping[Node, torch.Tensor]) -> Any:
        """Returns the prepared tensor. Where there is nothing to do, that is a view of one of the `sources`."""
        values: dict[Node, Any] = {}
        with torch.no_grad():
            for node in self.ancestors:
                values[node] = sources[node].detach() if node.kind == "input" else node.evaluate(values.__getitem__)
                if (node.kind, node.name) == ("pytorch", "input") and node.dtype:
                    _require_as_traced(values[node], node)
        tensor = values[self.node]
        if self.shape is None:
            return tensor
        tensor = tensor.view(self.shape)
        is_aligned = tensor.data_ptr() % ALIGNMENT == 0
        if self.packer:  # a passing copy among the lasting ones would break up their huge pages
            return self.packer(tensor if is_aligned else usable(tensor), mapped(*self.packer.layout, tensor.device))
        return tensor if is_aligned else mapped(self.shape, tensor.dtype, tensor.device).copy_(tensor)


def _require_as_traced(weight: torch.Tensor, node: Node) -> None:
    """Raises UntraceableError for a view that a weight has become through `.data`, which PyTorch 2.11's guards miss."""
    if weight.shape != node.shape or weight.is_neg() or weight.is_conj():
        raise UntraceableError("a weight has got another shape or sign, which Dynamo has not noticed")
