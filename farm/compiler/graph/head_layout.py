"""Has a CPU's dense layer store its result head by head, where only attention reads it.

Attention then reads each head as one run of memory, and not as short pieces of long rows. The layer's stores are
spread further apart in return, so only the whole model's latency can say whether that pays.
"""

from collections.abc import Collection, Sequence

from farm.compiler.graph.eager import eager_function
from farm.compiler.graph.kernel import FusedKernel, Step, nodes_of
from farm.compiler.graph.nodes import Node, View, map_views, readers_among

_VECTOR = 16  # of the results that a template stores at once, which must be of one head


def with_heads_major(steps: Sequence[Step], outputs: Collection[Node]) -> list[Step]:
    """Returns the steps with such layers' results as [head, row, column].

    Their readers are changed in place, so call it before anything has asked those kernels for their inputs.
    """
    readers = readers_among([node for step in steps for node in nodes_of(step)])
    layers = (x for x in steps if isinstance(x, FusedKernel) and _is_fixed_layer(x) and x.output not in outputs)
    changed: dict[Step, Step] = {layer: _by_heads(layer, readers[layer.output]) for layer in layers}
    return [changed.get(step, step) for step in steps]


def _by_heads(layer: FusedKernel, uses: Sequence[tuple[Node, View]]) -> FusedKernel:
    """Returns the layer with the new layout, and redirects its readers, or else returns the layer as it is."""
    if {user.kind for user, _ in uses} != {"attention"} or any(view.sizes for _, view in uses):
        return layer
    result, width = layer.output, uses[0][1].shape[-1]
    rows, columns = result.shape
    if rows == 1 or columns == width or columns % width or width % _VECTOR:
        return layer
    shape, args = (columns // width, rows, width), (result.whole, width)
    by_heads = Node("shift", "by_heads", args, shape, result.dtype, eager_function("by_heads"))
    moved = {view: _moved(view, by_heads) for _, view in uses}
    if not all(moved.values()):
        return layer
    for user, _ in uses:
        user.args = map_views(user.args, lambda view: moved.get(view, view))
    return FusedKernel((*layer.nodes, by_heads))


def _is_fixed_layer(kernel: FusedKernel) -> bool:
    products = [node for node in kernel.nodes if node.name == "matmul"]
    return any(tuple(x.args[3]) == (0, 1) and x.args[1].is_static for x in products) and not kernel.variables


def _moved(view: View, by_heads: Node) -> View | None:
    """Returns the same [batch, head, position, column] of the new buffer, or None unless the view takes whole heads."""
    heads, rows, width = by_heads.shape
    if view.shape[3] != width or view.strides[1] not in (0, width) or view.strides[3] != 1:
        return None
    (batch, across), (position, within) = (divmod(view.strides[axis], view.node.shape[1]) for axis in (0, 2))
    first, rest = divmod(view.offset, width)
    if across or within or rest or first + view.shape[1] > heads:
        return None
    strides = (batch * width, view.strides[1] * rows, position * width, 1)
    return View.of(by_heads, view.shape, strides, first * rows * width)
