"""Prepares weights for kernels once, and again when they change.

Preparing means folding, transforming, aligning and packing. `farm.load` and the backend both keep the results in a
`WeightCache`, and `_state` alone decides whether a weight has changed.
"""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from farm.compiler.executor.memory import mapped
from farm.compiler.graph.nodes import Node, Shape, ancestry, map_views
from farm.compiler.tir.build import ALIGNMENT, Packer

T = TypeVar("T")

_SAMPLED_ELEMENTS = 64
_refresh_count = 0


def refresh() -> None:
    """Makes compiled models and loaded kernels pack their weights again, after a change that PyTorch does not count.

    Those are writes through `.data` or NumPy, writes to tensors that were made under `torch.inference_mode`, and
    on a GPU the statistics that batch normalisation gathers in training mode.
    """
    global _refresh_count
    _refresh_count += 1


def _count_fused_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Raises the versions of the parameters that a fused optimiser has updated, as other optimisers do themselves."""
    for group in optimizer.param_groups:
        if group.get("fused"):
            torch.autograd.graph.increment_version([x for x in group["params"] if x.grad is not None])


register_optimizer_step_post_hook(_count_fused_step)


class _Entry(NamedTuple):
    """Holds a cached value, and what shows whether it is still valid."""

    value: Any
    state: list[Any]
    watches: list[weakref.ref]  # whose callbacks drop the entry, and run only while these references are alive


class WeightCache:
    """Remembers what was prepared from some weights, until one of them changes or is freed.

    It holds no reference to a weight. A cached value must hold none either, or that weight would never be freed.

    A `quick` cache is for looking up all of a model's weights on every call. It knows a weight by its address alone, so
    the caller must guarantee the strides, as Dynamo's guards do. It also skips the costlier checks of `_state`.
    """

    def __init__(self, quick: bool = False) -> None:
        self._quick = quick
        self._entries: dict[Hashable, _Entry] = {}

    def get(
        self,
        weights: Sequence[torch.Tensor],
        prepare: Callable[[], T],
        *,
        purpose: Hashable = None,
        statistics: Sequence[torch.Tensor] = (),
    ) -> T:
        """Returns what `prepare` last made of these weights, and calls it first if that is missing or out of date.

        `purpose` tells apart several values that are prepared from the same weights. `statistics` are the weights that
        batch normalisation updates in training mode.
        """
        if self._quick:
            places = [x.data_ptr() for x in weights]
        else:
            places = [(id(x.untyped_storage()), x.storage_offset(), x.stride()) for x in weights]
        key, state = (purpose, *places), _state(weights, statistics, self._quick)
        entry = self._entries.get(key)
        if entry is None or entry.state != state:
            entry = self._entries[key] = _Entry(prepare(), state, self._watch(weights, key))
        return entry.value

    def clear(self) -> None:
        self._entries.clear()

    def _watch(self, weights: Sequence[torch.Tensor], key: Hashable) -> list[weakref.ref]:
        """Drops the entry when one of the weights is freed, before another tensor can take its address or its id."""
        cache = weakref.ref(self)

        def forget(_: object) -> None:
            if alive := cache():
                alive._entries.pop(key, None)

        return [weakref.ref(weight.untyped_storage(), forget) for weight in weights]


def _state(weights: Sequence[torch.Tensor], statistics: Sequence[torch.Tensor], quick: bool) -> list[Any]:
    """Returns a value that differs between two calls if one of the weights is known to have changed in between.

    PyTorch counts most in-place writes in a tensor's version. It does not count those to batch normalisation's running
    `statistics`, which are small enough to compare whole. An inference tensor has no version, so it is sampled instead,
    unless `quick`. Contents are read only on the CPU, since reading a GPU's would make every call wait for the device.
    """
    versions = [None if x.is_inference() else x._version for x in weights]
    state: list[Any] = [_refresh_count, versions, _contents(statistics)]
    if not quick:
        state.append([x.data_ptr() for x in weights])  # a storage can be given other memory in place
        state.append([_sample(x) for x in weights if x.is_inference() and x.is_cpu and x.numel()])
    return state


def _contents(statistics: Sequence[torch.Tensor]) -> bytes:
    vectors = [tensor for tensor in statistics if tensor.is_cpu and tensor.dim() == 1]
    return torch.cat(vectors).view(torch.uint8).numpy().tobytes() if vectors else b""


def _sample(weight: torch.Tensor) -> list[Any]:
    """Returns evenly spaced elements of the weight's memory, which show any change but a local one."""
    span = sum((extent - 1) * stride for extent, stride in zip(weight.shape, weight.stride(), strict=True))
    step = span // _SAMPLED_ELEMENTS | 1  # odd, so that it does not keep to one column of a power-of-two width
    return weight.as_strided((span // step + 1,), (step,)).tolist()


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
        tensor = values[self.node]
        if self.shape is None:
            return tensor
        tensor = tensor.view(self.shape)
        if tensor.data_ptr() % ALIGNMENT:
            tensor = mapped(self.shape, tensor.dtype, tensor.device).copy_(tensor)
        return self.packer(tensor, into=mapped(*self.packer.layout, tensor.device)) if self.packer else tensor
