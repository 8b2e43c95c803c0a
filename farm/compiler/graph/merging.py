"""Merges dense layers that read the same input, such as attention's queries, keys and values, into one product.

That product packs its input once and wakes the threads once, and has more panels to share out among them. On a GPU it
is one launch, with more tiles to fill the multiprocessors.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch

from farm.compiler.graph.fusion import fuse
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.nodes import Node, View, map_views, readers_among
from farm.compiler.graph.sizes import UndecidedSizeError, sizes_in

Layer = Sequence[Node]  # a product and its epilogue, in order

_PRODUCTS = ("matmul", "conv", "attention")
_READ_SLICES = ("pointwise", "shift", "attention")  # the kinds of node that read a slice without a copy
_SLICE_BYTES = 16  # a GPU's kernels need each slice to start at a multiple of that
# A merged weight is a copy. Beyond this size, a launch is too small a part of the time to be worth a GPU's memory.
_MOST_GPU_BYTES = 2**25


def merge_products(nodes: Sequence[Node], outputs: Collection[Node], device: str) -> list[Node]:
    """Returns the nodes with such layers merged. Their readers are changed in place, to read slices of the result.

    A layer of floats with an epilogue keeps that, and so stays apart. So do layers with a product of another input
    between them: a decoder would otherwise hold the keys and values of all its blocks at once. Layers of integers
    always have an epilogue, which scales their sums, and merge if those differ only in their weights.
    """
    readers = readers_among(nodes)
    groups: dict[Any, list[Layer]] = defaultdict(list)
    kernels = [step for step in fuse(nodes, outputs) if isinstance(step, FusedKernel)]
    products = [(node, kernel) for kernel in kernels for node in kernel.nodes if node.name in _PRODUCTS]
    for run, (_, neighbours) in enumerate(groupby(products, key=lambda product: product[0].args[0])):
        for product, kernel in neighbours:
            if kernel.output in outputs or not _is_dense_layer(product) or not (form := _form(product, kernel.nodes)):
                continue
            if all(user.kind in _READ_SLICES and _strides_in(view, 1) for user, view in readers[kernel.output]):
                groups[run, form].append(kernel.nodes)
    wanted = [group for group in groups.values() if device == "cpu" or _suit_a_gpu([x[0] for x in group])]
    return _with_merged(nodes, wanted)


def merged_pair(nodes: Sequence[Node]) -> list[Node]:
    """Does the same for the nodes of one kernel of a GPU, which may have both layers of a gated pair."""
    layers = [node for node in nodes if _is_dense_layer(node)]
    is_alike = len({layer.args[2] is None for layer in layers}) == 1
    return _with_merged(nodes, [[[x] for x in layers]] if is_alike and _suit_a_gpu(layers) else [])


def bias_of(product: Node) -> View | None:
    """Returns a matmul's bias as one row, or None unless it has one that is the same for all rows."""
    bias = product.args[2]
    return View.of(bias.node, bias.shape[1:], bias.strides[1:], bias.offset) if bias and not bias.strides[0] else None


def _suit_a_gpu(layers: Sequence[Node]) -> bool:
    is_aligned = not any(layer.shape[1] * layer.args[1].dtype.itemsize % _SLICE_BYTES for layer in layers)
    return is_aligned and sum(x.args[1].node.size * x.args[1].dtype.itemsize for x in layers) <= _MOST_GPU_BYTES


def _with_merged(nodes: Sequence[Node], groups: Sequence[Sequence[Layer]]) -> list[Node]:
    readers = readers_among(nodes)
    replacements: dict[Node, list[Node]] = {}
    for group in (group for group in groups if len(group) > 1):
        merged, start = _merged(group), 0
        replacements |= {node: [] for layer in group for node in layer} | {group[0][-1]: merged}
        for *_, result in group:
            _redirect({user for user, _ in readers[result]}, result, merged[-1], start)
            start += result.shape[1]
    return [each for node in nodes for each in replacements.get(node, [node])]


def _is_dense_layer(node: Node) -> bool:
    if node.name != "matmul" or node.args[4:] not in ((), ("int32",)) or tuple(node.args[3]) != (0, 1):
        return False
    _, weight, bias, *_ = node.args
    has_plain_bias = bias is None or ((row := bias_of(node)) and row.is_static)
    return bool(weight.is_static and weight.is_dense and has_plain_bias)


def _form(product: Node, layer: Layer) -> Hashable | None:
    """Returns what must be equal in layers that merge, or None if this one can merge with no other."""
    if len(layer) > 1 and product.dtype != torch.int32:
        return None

    def described(x: Any) -> Hashable:
        if not isinstance(x, View):
            return repr(x)
        if x.node in layer:
            return layer.index(x.node)
        if _is_by_column(x):
            return x.dtype
        return product if x.strides[1] else x.narrow(1, 0, 1)  # only one value for each row can be shared

    epilogue = [node for node in layer if node is not product]
    if any(node.kind != "pointwise" or not node.operands() or node.shape != product.shape for node in epilogue):
        return None
    steps = tuple((node.name, node.dtype, *map(described, node.args)) for node in epilogue)
    return layer.index(product), product.args[2] is None, product.args[1].dtype, product.dtype, steps


def _is_by_column(x: View) -> bool:
    """Says whether an epilogue's operand is a weight that is the same for all rows."""
    return x.node.static and not x.strides[0] and not sizes_in((x.strides, x.offset))


def _strides_in(view: View, columns: int) -> list[Any] | None:
    """Returns the view's strides if its buffer's rows were `columns` apart, or None if an axis runs over two rows."""
    width, reach, strides = view.node.shape[1], view.offset, []
    try:
        for extent, stride in zip(view.shape, view.strides, strict=True):
            is_along_rows = stride % width == 0
            strides.append(stride // width * columns if is_along_rows else stride)
            reach += 0 if is_along_rows else (extent - 1) * stride
    except UndecidedSizeError:
        return None
    return strides if isinstance(reach, int) and reach < width else None


def _merged(layers: Sequence[Layer]) -> list[Node]:
    """Returns the nodes of one layer that has the columns of all these."""
    shape = (layers[0][0].shape[0], sum(layer[0].shape[1] for layer in layers))
    merged: dict[Node, Node] = {}  # by the first layer's nodes

    def operand(x: Any, *others: Any) -> Any:
        if not isinstance(x, View):
            return x
        if x.node in merged:
            return merged[x.node].whole
        if _is_by_column(x):
            return _joined([View.of(y.node, y.shape[1:], y.strides[1:], y.offset) for y in (x, *others)]).expand(shape)
        return View.of(x.node, shape, x.strides, x.offset)

    for first, *others in zip(*layers, strict=True):
        alike = list(zip(first.args, *(node.args for node in others), strict=True))
        if first.name == "matmul":
            weight = _joined([x.permute((1, 0)) for x in alike[1]]).permute((1, 0))
            args = (first.args[0], weight, operand(*alike[2]), (0, 1), *first.args[4:])
        else:
            args = tuple(operand(*each) for each in alike)
        merged[first] = replace(first, args=args, shape=shape)
    return list(merged.values())


def _joined(parts: list[View]) -> View:
    """Concatenates weights along their first axis, ahead of time."""
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return Node("pytorch", "cat", (parts,), shape, parts[0].dtype, torch.cat, static=True).whole


def _redirect(users: Collection[Node], layer: Node, merged: Node, start: int) -> None:
    def moved(view: View) -> View:
        if view.node is not layer:
            return view
        return View.of(merged, view.shape, _strides_in(view, merged.shape[1]) or (), view.offset + start)

    for user in users:
        user.args = map_views(user.args, moved)
