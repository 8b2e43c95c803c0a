"""Runs a convolution or a pool over a batch of any size as a kernel of fixed shapes, once for each image.

That kernel is the one that a batch of one has, with its schedules and its winners.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from farm.compiler.graph.kernel import FusedKernel, parameter_shape
from farm.compiler.graph.nodes import Node, View, map_views
from farm.compiler.graph.sizes import Size, resolved, sizes_in

WINDOWS = ("conv", "max_pool", "average_pool")
_ALIGNMENT = 64  # in bytes, which a kernel assumes of each image's start


@dataclass(frozen=True)
class PerItem:
    """Holds the kernel for one image."""

    kernel: FusedKernel
    steps: list[int]  # for each input and the output, the elements from one image to the next; 0 if all share it

    def looped(self, function: Callable[..., Any]) -> Callable[..., None]:
        """Wraps the built kernel, so that it takes the batch's size and then the whole batch's buffers."""

        def run(count: int, *buffers: Any) -> None:
            images = [
                x.as_strided((count, step), (step, 1)).unbind() if step else [x] * count
                for x, step in zip(buffers, self.steps, strict=False)
            ]
            for arguments in zip(*images, strict=True):
                function(*arguments, *buffers[len(self.steps) :])

        return run


def per_item(kernel: FusedKernel) -> PerItem | None:
    """Returns the kernel for one image, or None unless this is a window whose only run-time size is its batch."""
    if len(kernel.variables) != 1 or not any(node.name in WINDOWS for node in kernel.nodes):
        return None
    whole = kernel.generic
    (batch,) = whole.variables
    views = [*whole.inputs, whole.output.whole]
    if not all(node.sizes == [batch] * (1 + _batched_operands(node, batch)) for node in whole.nodes):
        return None
    if not all(node.shape[0] == batch and (node.kind == "pointwise" or node.name in WINDOWS) for node in whole.nodes):
        return None
    if any(sizes_in(parameter_shape(x)) and (x.axes or [])[:1] != [0] for x in views):
        return None
    steps = [x.strides[0] if x.sizes else 0 for x in views]
    if any(step * x.dtype.itemsize % _ALIGNMENT for step, x in zip(steps, views, strict=True)):
        return None
    return PerItem(_for_one(whole, batch), steps)


def _batched_operands(node: Node, batch: Size) -> int:
    """Counts the operands whose first axis is the batch."""
    return sum(view.shape[:1] == (batch,) for view in node.operands())


def _for_one(whole: FusedKernel, batch: Size) -> FusedKernel:
    one = {symbol.name: 1 for symbol in batch.terms[0][0]}
    nodes = {
        x: Node(x.kind, x.name, (), resolved(x.shape, one), x.dtype, x.function, static=x.static)
        for x in (*(view.node for view in whole.inputs), *whole.nodes)
    }
    for node in whole.nodes:
        nodes[node].args = map_views(
            node.args, lambda x: View.of(nodes[x.node], resolved(x.shape, one), x.strides, x.offset)
        )
    return FusedKernel(tuple(nodes[node] for node in whole.nodes), splits_float32=whole.splits_float32)
