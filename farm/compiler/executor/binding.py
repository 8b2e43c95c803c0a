"""Finds the prepared weights of the model instance that a graph is called for."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from farm.compiler.executor.changes import Round
from farm.compiler.executor.cuda_graphs import CudaGraphs
from farm.compiler.executor.fixed_calls import FixedCall
from farm.compiler.executor.memory import borrowed, trim_heap, unmap_compiler
from farm.compiler.executor.survey import Revisions, build_ahead
from farm.compiler.executor.tensor_fields import reads_natively
from farm.compiler.executor.weights import Weight, WeightCache, is_being_captured, revisions_of
from farm.compiler.graph.nodes import Node, Shape

_LARGE_BYTES = 2**22

# By `Weight.recipe`, so that the graphs for several input shapes share their copies. Each cache lives as long as a
# binder holds it.
_shared_caches: WeakValueDictionary[Hashable, WeightCache] = WeakValueDictionary()


class _Alias(NamedTuple):
    """Describes a prepared weight that is only a view of an original. Holding the view would keep that alive."""

    source: int  # the original's index in `Weight.sources`
    shape: Shape
    strides: Shape
    offset: int  # from the original's own storage offset

    def of(self, original: torch.Tensor) -> torch.Tensor:
        return original.as_strided(self.shape, self.strides, original.storage_offset() + self.offset)


@dataclass
class Binding:
    """Holds the prepared weights of one model instance. It keeps none of the originals alive."""

    copies: dict[Hashable, torch.Tensor] = field(default_factory=dict)
    aliases: list[tuple[Hashable, Node, _Alias]] = field(default_factory=list)
    # The aliases that only views read, and that start where their originals do. Those serve as they are.
    originals: dict[Hashable, Node] = field(default_factory=dict)
    in_place: set[Node] = field(default_factory=set)  # the originals that a call reads, and not copies of them
    copied: set[Node] = field(default_factory=set)  # the originals that the copies come from
    has_indices: bool = False  # whether a copy holds integers that come from the originals, and may be indices
    # By arena. They are kept here because they have these weights' addresses built in.
    cuda_graphs: dict[Hashable, CudaGraphs] = field(default_factory=dict)
    fixed_calls: dict[Hashable, FixedCall] = field(default_factory=dict)  # likewise

    def fill(self, values: dict[Any, Any]) -> None:
        """Adds the prepared weights to a call's values, which must hold the originals already."""
        values |= self.copies
        self.fill_in_place(values)

    def fill_in_place(self, values: dict[Any, Any]) -> None:
        """Adds only those that are no copies."""
        for key, source in self.originals.items():
            values[key] = values[source]
        for key, source, alias in self.aliases:
            values[key] = alias.of(values[source])


class Binder:
    """Keeps a binding for each set of weights that a graph is called with.

    Dynamo gives one graph to all instances of a module, so there may be many. A call whose weights have not changed
    costs one look-up. Otherwise each weight is looked up on its own, and prepared again only if it has to be.
    """

    def __init__(self, weights: Mapping[Hashable, Weight], sources: Sequence[Node]) -> None:
        """Takes the weights by their keys among a call's values, and the graph's inputs to watch for changes."""
        self._weights, self._sources = weights, sources
        self._bindings = WeightCache()
        self._has_bound = False
        with Round():
            self._caches = {key: _shared_caches.setdefault(each.recipe, WeightCache()) for key, each in weights.items()}

    def bind(self, inputs: Mapping[Node, torch.Tensor]) -> Binding:
        """Returns the prepared weights for one call. They are valid only while the caller holds `inputs`."""
        if is_being_captured() and any(getattr(x, "is_cuda", False) for x in inputs.values()):
            return self._new_binding(inputs, is_captured=True)[0]
        return self.bind_sources(list(map(inputs.__getitem__, self._sources)))

    def bind_sources(self, originals: Sequence[torch.Tensor]) -> Binding:
        """Does the same given only the watched inputs, in their order, for a call that is not being captured."""

        def new_binding() -> tuple[Binding, Revisions]:
            return self._new_binding(dict(zip(self._sources, originals, strict=True)))

        if not self._has_bound:
            self._has_bound = True
            _make_room([x for x in originals if x.is_cpu])
        return self._bindings.get_with_revisions(originals, new_binding)[0]

    def _new_binding(self, inputs: Mapping[Node, torch.Tensor], is_captured: bool = False) -> tuple[Binding, Revisions]:
        binding = Binding()
        revisions: Revisions = {}
        for key, weight in self._weights.items():
            originals, cache = [inputs[node] for node in weight.sources], self._caches[key]
            if is_captured and any(x.is_cuda for x in originals):
                prepared = _prepare(weight, originals)
            elif is_captured:  # a constant, which may have been copied from the host, as no graph can do
                prepared = cache.peek(originals)
                prepared = _prepare(weight, originals) if prepared is None else prepared
            else:
                prepared, read = cache.get_with_revisions(originals, partial(_observed, weight, originals))
                revisions |= read
            if not isinstance(prepared, _Alias):
                binding.copies[key] = prepared
                binding.copied.update(weight.sources)
                binding.has_indices |= bool(originals) and weight.node.dtype in (torch.int32, torch.int64, None)
                continue
            binding.in_place.add(weight.sources[prepared.source])
            original = originals[prepared.source]
            view = borrowed(original)
            if weight.shape is None and weight.node.dtype and not prepared.offset:
                binding.originals[key] = weight.sources[prepared.source]
            elif weight.shape is None or view.untyped_storage() is original.untyped_storage():
                binding.aliases.append((key, weight.sources[prepared.source], prepared))
            else:  # only a kernel takes it, so it cannot become a result that outlives the original
                binding.copies[key] = prepared.of(view)
        return binding, revisions


def _make_room(originals: Sequence[torch.Tensor]) -> None:
    """Gives back the memory that tracing and building have used, before the copies of a large model add to it."""
    if sum(x.nbytes for x in originals) >= _LARGE_BYTES:
        build_ahead(originals)
        with Round():
            reads_natively(originals)  # which builds its code while the compiler is still mapped
        unmap_compiler()
        trim_heap()


def _observed(weight: Weight, originals: Sequence[torch.Tensor]) -> tuple[torch.Tensor | _Alias, Revisions]:
    """Prepares a weight to be cached. One that is read in place is always current, so its contents are not watched."""
    revisions = revisions_of(originals)
    prepared = _prepare(weight, originals)
    if isinstance(prepared, _Alias):
        return prepared, {}
    if prepared.is_cuda:
        torch.cuda.current_stream(prepared.device).synchronize()  # calls on other streams will read it too
    elif prepared.nbytes >= _LARGE_BYTES and len(weight.ancestors) > 1:
        trim_heap()  # of the steps on the way to it
    return prepared, revisions


def _prepare(weight: Weight, originals: Sequence[torch.Tensor]) -> torch.Tensor | _Alias:
    views = [borrowed(x) for x in originals]
    tensor: torch.Tensor = weight.compute(dict(zip(weight.sources, views, strict=True)))
    for index, view in enumerate(views):
        if view.untyped_storage() is tensor.untyped_storage():
            if (tensor.dtype, tensor.is_conj(), tensor.is_neg()) != (view.dtype, view.is_conj(), view.is_neg()):
                return tensor.clone()
            return _Alias(index, tensor.shape, tensor.stride(), int(tensor.storage_offset() - view.storage_offset()))
    return tensor
