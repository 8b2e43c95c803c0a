"""Finds the prepared weights of the model instance that a graph is called for."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from farm.compiler.executor.cuda_graphs import CudaGraphRunner
from farm.compiler.executor.weights import Weight, WeightCache
from farm.compiler.graph.aten_layer_rules import running_statistics
from farm.compiler.graph.nodes import Node, Shape, ancestry

# By `Weight.recipe`, so that the graphs for several input shapes share their copies. Each cache lives as long as a
# binder holds it.
_shared_caches: WeakValueDictionary[Hashable, WeightCache] = WeakValueDictionary()


class _Alias(NamedTuple):
    """Describes a prepared weight that is only a view of an original. Holding the view would keep that alive."""

    source: int  # the original's index in `Weight.sources`
    shape: Shape
    strides: Shape
    offset: int  # from the original's own storage offset


@dataclass
class Binding:
    """Holds the prepared weights of one model instance. It keeps none of the originals alive."""

    copies: dict[Hashable, torch.Tensor] = field(default_factory=dict)
    aliases: list[tuple[Hashable, Node, _Alias]] = field(default_factory=list)
    # By the id of an arena. They are kept here because they have these weights' addresses built in.
    cuda_graphs: dict[int, CudaGraphRunner] = field(default_factory=dict)

    def fill(self, values: dict[Any, Any]) -> None:
        """Adds the prepared weights to a call's values, which must hold the originals already."""
        values |= self.copies
        for key, source, (_, shape, strides, offset) in self.aliases:
            values[key] = values[source].as_strided(shape, strides, values[source].storage_offset() + offset)


class Binder:
    """Keeps a binding for each set of weights that a graph is called with.

    Dynamo gives one graph to all instances of a module, so there may be many. A call whose weights have not changed
    costs one quick look-up. Otherwise each weight is looked up on its own, and prepared again only if it has to be.
    """

    def __init__(self, weights: Mapping[Hashable, Weight], sources: Sequence[Node]) -> None:
        """Takes the weights by their keys among a call's values, and the graph's inputs to watch for changes."""
        self._weights, self._sources = weights, sources
        self._bindings = WeightCache(quick=True)
        statistics = {key: _statistics_of(weight) for key, weight in weights.items()}
        self._statistics = list({node for nodes in statistics.values() for node in nodes})
        # A change to running statistics does not show on a GPU, so every new binding folds them again.
        self._caches = {
            key: _shared_caches.setdefault(weight.recipe, WeightCache())
            for key, weight in weights.items()
            if not statistics[key]
        }

    def bind(self, inputs: Mapping[Node, torch.Tensor]) -> Binding:
        return self._bindings.get(
            [inputs[node] for node in self._sources],
            lambda: self._new_binding(inputs),
            statistics=[inputs[node] for node in self._statistics],
        )

    def _new_binding(self, inputs: Mapping[Node, torch.Tensor]) -> Binding:
        binding = Binding()
        for key, weight in self._weights.items():
            if key in self._caches:
                originals = [inputs[node] for node in weight.sources]
                prepared = self._caches[key].get(originals, partial(_prepare, weight, inputs))
            else:
                prepared = _prepare(weight, inputs)
            if isinstance(prepared, _Alias):
                binding.aliases.append((key, weight.sources[prepared.source], prepared))
            else:
                binding.copies[key] = prepared
        if device := next((x.device for x in binding.copies.values() if x.is_cuda), None):
            torch.cuda.current_stream(device).synchronize()  # calls on other streams will read them too
        return binding


def _prepare(weight: Weight, inputs: Mapping[Node, torch.Tensor]) -> torch.Tensor | _Alias:
    tensor = weight.compute(inputs)
    for index, node in enumerate(weight.sources):
        if inputs[node].untyped_storage() is tensor.untyped_storage():
            return _Alias(index, tensor.shape, tensor.stride(), tensor.storage_offset() - inputs[node].storage_offset())
    return tensor


def _statistics_of(weight: Weight) -> list[Node]:
    """Returns the inputs that hold the running means and variances which the weight folds in."""
    folded = [view.node for node in weight.ancestors if (view := running_statistics(node))]
    return [node for node in ancestry(folded) if node.kind == "input"]
