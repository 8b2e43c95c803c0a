"""Weights as kernels want them: folded, transformed, packed and aligned once, and again when they change."""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from farm.compiler.executor.memory import mapped
from farm.compiler.graph.aten_layer_rules import running_statistics
from farm.compiler.graph.nodes import Node, Shape, ancestry, map_views
from farm.compiler.tir.build import ALIGNMENT, Packer

_epoch = 0
# Graphs for several input shapes share their copies. Each entry lives as long as a binding holds it.
_prepared: "weakref.WeakValueDictionary[Hashable, torch.Tensor]" = weakref.WeakValueDictionary()


def refresh() -> None:
    """Makes compiled models pack their weights again, after a change that PyTorch does not count.

    Those are writes through `.data` or NumPy, writes to tensors that were made under `torch.inference_mode`, and
    on a GPU the statistics that batch normalisation gathers in training mode.
    """
    global _epoch
    _epoch += 1


def _count_fused_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Unlike the others, a fused optimiser leaves its parameters' versions as they were."""
    for group in optimizer.param_groups:
        if group.get("fused"):
            torch.autograd.graph.increment_version([x for x in group["params"] if x.grad is not None])


register_optimizer_step_post_hook(_count_fused_step)


@dataclass(frozen=True)
class Weight:
    """A result that depends on weights and constants alone."""

    node: Node
    shape: Shape | None = None  # in which a TVM kernel takes it; None for PyTorch
    packer: Packer | None = None

    @cached_property
    def ancestors(self) -> list[Node]:
        return ancestry([self.node])

    @cached_property
    def statistics(self) -> list[Node]:
        """The inputs that batch normalisation changes in training mode, which PyTorch does not count."""
        folded = [view.node for node in self.ancestors if (view := running_statistics(node))]
        return [node for node in ancestry(folded) if node.kind == "input"]

    @cached_property
    def recipe(self) -> Hashable:
        number = {node: n for n, node in enumerate(self.ancestors)}

        def described(node: Node) -> Hashable:
            args = map_views(
                (node.args, *node.kwargs.items()), lambda v: (number[v.node], v.shape, v.strides, v.offset)
            )
            return node.function, repr(args), node.shape, node.dtype, node.order

        return tuple(map(described, self.ancestors)), self.shape, self.packer and self.packer.key

    def compute(self, sources: Mapping[Node, torch.Tensor]) -> Any:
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


@dataclass
class Binding:
    """The weights of one model instance. It keeps none of the originals alive."""

    stamp: list[Hashable]
    copies: dict[Hashable, Any] = field(default_factory=dict)
    aliases: list[tuple[Hashable, Node, Shape, Shape, int]] = field(default_factory=list)  # usable where they lie
    watches: list[Any] = field(default_factory=list)
    replays: dict[int, Any] = field(default_factory=dict)  # CUDA graphs, which have these addresses built in

    def fill(self, values: dict[Any, Any]) -> None:
        values |= self.copies
        for key, source, shape, strides, offset in self.aliases:
            values[key] = values[source].as_strided(shape, strides, values[source].storage_offset() + offset)


class Binder:
    """Dynamo gives one graph to all instances of a module, so there is a binding for each set of addresses."""

    def __init__(self, weights: Mapping[Hashable, Weight], sources: Sequence[Node]) -> None:
        self._weights, self._sources = weights, sources
        self._statistics = list({node for weight in weights.values() for node in weight.statistics})
        self._bindings: dict[tuple[int, ...], Binding] = {}

    def bind(self, inputs: Mapping[Node, torch.Tensor]) -> Binding:
        tensors = [inputs[source] for source in self._sources]
        addresses = tuple([tensor.data_ptr() for tensor in tensors])
        stamp = [_epoch, *map(_version, tensors), _contents([inputs[node] for node in self._statistics])]
        binding = self._bindings.get(addresses)
        if binding is None or binding.stamp != stamp:
            binding = self._prepare(inputs, stamp)
            binding.watches = self._watch(tensors, addresses)
            self._bindings[addresses] = binding
        return binding

    def _prepare(self, inputs: Mapping[Node, torch.Tensor], stamp: list[Hashable]) -> Binding:
        binding = Binding(stamp)
        for key, weight in self._weights.items():
            sources = {source: inputs[source] for source in _sources(weight)}
            identity = (weight.recipe, _epoch, *((x.data_ptr(), _version(x), x.stride()) for x in sources.values()))
            if weight.statistics or (tensor := _prepared.get(identity)) is None:
                tensor = weight.compute(sources)
            source = next((n for n, x in sources.items() if x.untyped_storage() is tensor.untyped_storage()), None)
            if source:
                offset = tensor.storage_offset() - sources[source].storage_offset()
                binding.aliases.append((key, source, tensor.shape, tensor.stride(), offset))
            else:
                binding.copies[key] = _prepared[identity] = tensor
        if device := next((x.device for x in binding.copies.values() if x.is_cuda), None):
            torch.cuda.current_stream(device).synchronize()  # calls on other streams will read them too
        return binding

    def _watch(self, tensors: Sequence[torch.Tensor], addresses: tuple[int, ...]) -> list[Any]:
        """Drops the binding when memory that it was made from is freed, before another tensor can get that address."""
        binder = weakref.ref(self)

        def forget(_: object) -> None:
            if alive := binder():
                alive._bindings.pop(addresses, None)

        return [weakref.ref(tensor.untyped_storage(), forget) for tensor in tensors]


def _sources(weight: Weight) -> list[Node]:
    return [node for node in weight.ancestors if node.kind == "input"]


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _contents(tensors: Sequence[torch.Tensor]) -> bytes:
    """Of those on the CPU: reading a GPU's would make every call wait for the device."""
    vectors = [tensor for tensor in tensors if tensor.is_cpu and tensor.dim() == 1]
    return torch.cat(vectors).view(torch.uint8).numpy().tobytes() if vectors else b""
