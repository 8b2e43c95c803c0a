"""Gives values the strides and aliases that they have in eager mode, where PyTorch or the caller will see them.

An FX node's example is the fake tensor that tracing gave it, which has eager mode's shape and strides. Its base is the
FX node whose memory it is a view of in eager mode.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from farm.compiler.graph.builder import GraphBuilder
from farm.compiler.graph.nodes import Node, UntraceableError, View, contiguous_strides, memory_order
from farm.compiler.graph.sizes import sizes_in
from farm.compiler.graph.symbols import Placement, SymbolTable

KERNEL_DTYPES = {torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.bool, torch.uint8}
KERNEL_DTYPES |= {torch.int8, torch.int16, torch.int32, torch.int64}


class EagerLayouts:
    """Lays out the values of one graph. `values` and `inputs` are the importer's, which it fills as it goes."""

    def __init__(
        self,
        build: GraphBuilder,
        symbols: SymbolTable,
        device: torch.device,
        values: Mapping[fx.Node, Any],
        inputs: Mapping[fx.Node, Node],
    ) -> None:
        self._build, self._symbols, self._device, self._values, self._inputs = build, symbols, device, values, inputs
        self._returned: dict[Node, fx.Node] = {}  # for each buffer that is returned, the base that it stands for

    def as_strided(self, node: fx.Node) -> View | None:
        """Returns the result of `as_strided`, or None if it looks at an input, whose memory only PyTorch has."""
        if (base := base_of(node)) in self._inputs:
            return None
        if not (view := self._eager_view(base, self._eager_buffer(base), node)):
            raise UntraceableError("it calls as_strided on a tensor with gaps")
        return view

    def operand(self, node: fx.Node) -> Any:
        """Returns `node`'s value with eager mode's strides. An input, or a view of one, shares the caller's memory."""
        base = base_of(node)
        if not isinstance(node.meta.get("val"), torch.Tensor):
            return self._values[node]
        if base not in self._inputs:
            return self._eager_view(base, self._eager_buffer(base), node) or self._values[node]
        given = self._inputs[base]
        if node is base:
            return given.whole
        place = self._place_in(base, node)
        static = given.static and not sizes_in(place)
        return self._build.add(Node("pytorch", "alias", (given.whole, *place), (), None, _alias, static=static))

    def _eager_buffer(self, base: fx.Node) -> Node:
        """Returns a buffer that holds `base` in eager mode's memory order."""
        example = example_of(base)
        shape, strides, _ = self._symbols.placement(example)
        value = self._values[base].permute(memory_order(shape, strides))
        if 0 not in shape and example.dtype in KERNEL_DTYPES and example.device == self._device:
            return self._build.contiguous(value).node
        return self._build.in_pytorch(torch.clone, [value], value.shape, value.dtype).node

    def _eager_view(self, base: fx.Node, buffer: Node, node: fx.Node) -> View | None:
        """Returns `node` with eager mode's strides and offset, as a view of `buffer`, which holds its `base`.

        Returns None if eager mode leaves gaps in the base, which no buffer has.
        """
        shape, strides, _ = self._symbols.placement(example_of(base))
        whole = View.of(buffer, shape, strides).permute(memory_order(shape, strides))
        if 0 not in shape and whole != View.of(buffer, whole.shape, contiguous_strides(whole.shape)):
            return None
        return View.of(buffer, *self._place_in(base, node))

    def _place_in(self, base: fx.Node, node: fx.Node) -> Placement:
        """Returns eager mode's placement of `node`, with its offset from the start of its `base`."""
        shape, strides, offset = self._symbols.placement(example_of(node))
        return Placement(shape, strides, offset - self._symbols.placement(example_of(base)).offset)

    def output(self, node: fx.Node) -> Any:
        """Returns an output that shares memory with exactly what it shares memory with in eager mode.

        So a buffer that is static, is an input's, or was already returned for another base is copied.
        """
        view, base = self.operand(node), base_of(node)
        if view.node.dtype is None:
            return view
        source = view.node
        if source.static or source.name == "input" or self._returned.setdefault(source, base) is not base:
            in_tvm = source.size and source.dtype in KERNEL_DTYPES and example_of(node).device == self._device
            copy = Node("pointwise" if in_tvm else "pytorch", "copy", (source.whole,), source.shape, source.dtype)
            copy.function = torch.clone
            source = self._build.add(copy, pure=False).node
        return View(source, view.shape, view.strides, view.offset)


def example_of(node: fx.Node) -> Any:
    return node.meta.get("val")


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [x for x in (value if isinstance(value, list | tuple) else [value]) if isinstance(x, torch.Tensor)]


def base_of(node: fx.Node) -> fx.Node:
    """Returns the FX node that `node` is a view of in eager mode, or else `node` itself."""
    source = node.args[0] if node.target is operator.getitem else node
    is_view = getattr(source.target, "is_view", False) or source.target is torch.ops.aten._unsafe_view.default
    if is_view and example_of(source.args[0]).dtype == example_of(node).dtype and not example_of(node).is_conj():
        return base_of(source.args[0])
    return node


def _alias(tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
