"""Hands some of a GPU program's products and attention to cuBLAS and cuDNN, through PyTorch.

A library takes a product's bias, and may take a batch norm, a residual and a ReLU as well. The rest of the epilogue
becomes a kernel of its own, so that it is not left to PyTorch operator by operator.
"""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from farm.compiler.graph.builder import GraphBuilder
from farm.compiler.graph.eager import eager_function, is_captured
from farm.compiler.graph.fusion import fuse
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.merging import bias_of, merged_pair
from farm.compiler.graph.nodes import IntPair, Node, UntraceableError, View, map_views
from farm.compiler.graph.program import Program
from farm.compiler.graph.scalars import HALF_PRECISION

_TO_NHWC, _TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)

_keeping_nan: dict[Hashable, bool] = {}


def in_libraries(program: Program, keys: Collection[str]) -> Program:
    """Returns an equal program in which libraries run the kernels of these `FusedKernel.key`s."""
    copies: dict[Node, Node] = {}

    def moved(value: Any) -> Any:
        return map_views(value, lambda view: replace(view, node=copies.get(view.node, view.node)))

    steps: list[FusedKernel | Node] = []
    for step in program.steps:
        nodes = step.nodes if isinstance(step, FusedKernel) else (step,)
        for node in nodes:
            copies[node] = replace(node, args=moved(node.args), kwargs={k: moved(x) for k, x in node.kwargs.items()})
        copied = [copies[node] for node in nodes]
        if not isinstance(step, FusedKernel):
            steps += copied
        elif step.key in keys and step.is_product:
            steps += _cut(copied)
        elif step.key in keys:
            steps += copied
        else:
            steps.append(replace(step, nodes=tuple(copied)))
    graph = replace(
        program.graph,
        outputs=moved(program.graph.outputs),
        effects=[copies.get(node, node) for node in program.graph.effects],
        unsupported={copies.get(node, node): name for node, name in program.graph.unsupported.items()},
        integers={node: moved(view) for node, view in program.graph.integers.items()},
    )
    return Program(graph, steps, program.device)


def _cut(nodes: list[Node]) -> list[FusedKernel | Node]:
    """Returns the steps of a kernel's nodes, which it changes so that the products are PyTorch's."""
    output, nodes = nodes[-1], merged_pair(nodes)
    for product in [node for node in nodes if node.name in ("matmul", "conv")]:
        epilogue = _Epilogue(product, nodes)
        replacements = (_convolution if product.name == "conv" else _matmul)(product, epilogue)
        place = nodes.index(epilogue.last)
        nodes = [*(x for x in nodes[:place] if x not in epilogue.taken), *replacements, *nodes[place + 1 :]]
    return fuse(nodes, {output})


class _Epilogue:
    """Finds the nodes after a product that a library can compute with it, among those of its kernel.

    Those are a convolution's factors and terms for each channel, then a residual if a ReLU follows, and an activation.
    """

    def __init__(self, product: Node, nodes: Sequence[Node]) -> None:
        self.taken, self._nodes = [product], nodes
        self.per_channel: list[tuple[str, View]] = []
        self.residual: View | None = None
        self.activation: str | None = None
        if product.name == "conv" and product.args[1].is_static and (not product.args[2] or product.args[2].is_static):
            self._take_per_channel(product)
        has_bias = bool(self.per_channel or (product.args[2] if product.name == "conv" else bias_of(product)))
        # cuDNN's fused kernels are slow for groups, and in float32 some turn NaN into zero.
        is_conv = product.name == "conv" and product.args[-1] == 1 and product.dtype in HALF_PRECISION
        if has_bias and (is_conv or (_is_plain_matmul(product) and product.dtype != torch.float64)):
            self._take_activation(product)

    @property
    def last(self) -> Node:
        return self.taken[-1]

    def _next(self, node: Node) -> tuple[Node, list[Any]] | None:
        """Returns the node's one reader with that one's other arguments, or None if it is read more than once."""
        uses = [user for user in self._nodes for view in user.operands() if view.node is node]
        return (uses[0], [x for x in uses[0].args if x != node.whole]) if len(uses) == 1 else None

    def _take_per_channel(self, product: Node) -> None:
        chain, steps = [product], []
        while found := self._next(chain[-1]):
            node, (other, *_) = found[0], found[1] or [None]
            if node.name in ("mul", "add") and isinstance(other, View) and not any(other.strides[:-1]):
                steps.append((node.name, View.of(other.node, other.shape[-1:], other.strides[-1:], other.offset)))
            elif node.name != "cast" or node.dtype not in (torch.float32, product.dtype):
                break
            if steps and not steps[-1][1].is_static:
                break
            chain.append(node)
            if node.dtype == product.dtype:
                self.taken, self.per_channel = list(chain), list(steps)

    def _take_activation(self, product: Node) -> None:
        chain, residual, found = [], None, self._next(self.last)
        if found and product.name == "conv" and found[0].name == "add" and isinstance(found[1][0], View):
            chain, (residual,), found = [found[0]], found[1], self._next(found[0])
        if not found or (residual and not (residual.is_contiguous and residual.shape == product.shape)):
            return
        node, others = found
        if node.name == "relu" or (node.name, others, product.name) == ("gelu", ["tanh"], "matmul"):
            self.taken, self.residual, self.activation = [*self.taken, *chain, node], residual, node.name


def _is_plain_matmul(node: Node) -> bool:
    return len(node.args) == 4 and tuple(node.args[3]) == (0, 1)


def _as_call(node: Node, function: Any, args: Sequence[Any]) -> Node:
    node.kind, node.name, node.function, node.args = "pytorch", function.__name__, function, tuple(args)
    return node


def _matmul(product: Node, epilogue: _Epilogue) -> list[Node]:
    if not _is_plain_matmul(product):
        return [_as_call(product, product.function, product.args)]
    a, b, bias, _ = product.args
    return [_as_call(epilogue.last, _dense, [a, b, bias_of(product) or bias, epilogue.activation])]


def _convolution(product: Node, epilogue: _Epilogue) -> list[Node]:
    image, weight, bias, *geometry = product.args
    build, (filters, *_), dtype = GraphBuilder(), weight.shape, product.dtype
    if epilogue.per_channel:
        factors = [x for name, x in epilogue.per_channel if name == "mul"]
        stored = weight.permute(_TO_NHWC)
        weight = build.in_pytorch(_scaled_weight, [stored, factors], stored.shape, dtype).permute(_TO_NCHW)
        bias = build.in_pytorch(_scaled_bias, [bias, epilogue.per_channel, dtype], (filters,), dtype)
    elif weight.is_static:  # which cuDNN would otherwise copy in every call
        weight = build.contiguous(weight.permute(_TO_NHWC)).permute(_TO_NCHW)
    stride, widths, _, groups = geometry
    is_dense = (*weight.shape[2:], *stride, groups) == (1,) * 5 and not any(map(any, widths))
    if is_dense and weight.is_static and not epilogue.residual:
        rows = image.reshaped((image.node.size // image.shape[3], image.shape[3]))
        args = [rows, weight.reshaped(weight.shape[:2]).permute((1, 0)), bias, epilogue.activation]
        return [_as_call(epilogue.last, _dense, args)]
    if epilogue.activation:
        return [_as_call(epilogue.last, _convolution_relu, [image, weight, bias, epilogue.residual, *geometry])]
    args = [image, weight, None, *geometry]
    if not bias:
        return [_as_call(epilogue.last, eager_function("conv"), args)]
    # PyTorch would add the bias in a kernel of its own.
    call, total = _as_call(replace(product), eager_function("conv"), args), epilogue.last
    total.kind, total.name, total.function = "pointwise", "add", eager_function("add")
    total.args = (call.whole, bias.expand(total.shape))
    return [call, total]


def _scaled_weight(weight: Tensor, factors: Sequence[Tensor]) -> Tensor:
    scaled = weight.to(torch.promote_types(weight.dtype, torch.float32))
    for factor in factors:
        scaled = scaled * factor[:, None, None, None]
    return _rounded(scaled, weight.dtype)


def _scaled_bias(bias: Tensor | None, steps: Sequence[tuple[str, Tensor]], dtype: torch.dtype) -> Tensor:
    total = torch.zeros_like(steps[0][1], dtype=torch.promote_types(dtype, torch.float32))
    for name, operand in [("add", bias), *steps] if bias is not None else steps:
        total = getattr(torch, name)(total, operand)
    return _rounded(total, dtype)


def _rounded(folded: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds a folded weight or bias. Raises UntraceableError if that overflows, which the unfolded sums need not."""
    rounded = folded.to(dtype)
    if not is_captured(folded) and rounded.isinf().any():
        raise UntraceableError(f"a convolution with its batch norm folded in has numbers too large for {dtype}")
    return rounded


def _dense(a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    if bias is None:
        return torch.mm(a, b)
    if activation != "relu":
        return torch._addmm_activation(bias, a, b, use_gelu=True) if activation else torch.addmm(bias, a, b)
    form = a.shape, a.stride(), b.shape, b.stride(), bias.dim(), torch.backends.cuda.matmul.fp32_precision
    if _keeps_nan(lambda x: torch._addmm_activation(x, a, b), bias, form):
        return torch._addmm_activation(bias, a, b)
    return torch.addmm(bias, a, b).relu_()


def _convolution_relu(
    image: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, stride: IntPair, widths: Any, *rest: Any
) -> Tensor:
    """Computes `relu(conv + bias + residual)` of NHWC images, in one of cuDNN's kernels if that is on and keeps NaN."""
    (top, bottom), (left, right) = widths
    geometry = tuple(stride), (top, left), tuple(rest[0]), rest[1]
    form = image.shape, weight.shape, residual is None, geometry
    is_accepted = (top, left) == (bottom, right) and torch.backends.cudnn.is_acceptable(image)
    if is_accepted and _keeps_nan(lambda x: _in_cudnn(image, weight, x, residual, geometry), bias, form):
        return _in_cudnn(image, weight, bias.contiguous(), residual, geometry)
    total = eager_function("conv")(image, weight, bias, stride, widths, *rest)
    return functional.relu(total if residual is None else total + residual)


def _in_cudnn(image: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, geometry: Sequence[Any]) -> Tensor:
    if residual is None:
        return torch.cudnn_convolution_relu(image.permute(_TO_NCHW), weight, bias, *geometry).permute(_TO_NHWC)
    image, residual = image.permute(_TO_NCHW), residual.permute(_TO_NCHW)
    return torch.cudnn_convolution_add_relu(image, weight, residual, 1, bias, *geometry).permute(_TO_NHWC)


def _keeps_nan(fused: Callable[[Tensor], Tensor], bias: Tensor, form: Hashable) -> bool:
    """Says whether a library's call with a ReLU gives NaN for a bias of NaN. Each `form` has a kernel of its own."""
    key = bias.device, bias.dtype, form
    if key not in _keeping_nan and not is_captured(bias):
        _keeping_nan[key] = bool(fused(torch.full_like(bias, math.nan)).isnan().all())
    return _keeping_nan.get(key, False)
