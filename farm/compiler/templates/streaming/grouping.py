"""Joins streaming kernels into fewer, with several outputs. On a GPU, a small kernel costs little more than its launch.

A kernel joins the first one that reads its result, as a residual sum joins its norm. Then kernels that follow each
other and pass no value, such as the rotations of queries and keys, are launched as one.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from farm.compiler.graph.kernel import FusedKernel, Step, nodes_of
from farm.compiler.graph.nodes import Node
from farm.compiler.graph.streamed import is_streamed, parts_of
from farm.compiler.templates.streaming.layout import ThreadLayout

_MOST_NODES, _MOST_BUFFERS = 96, 32  # of a joined kernel, which bound its compile time and its registers


def grouped(steps: Sequence[Step], outputs: Collection[Node]) -> list[Step]:
    """Returns steps that compute the same `outputs`. Any kernel that is not streamed stays as it is."""
    return _side_by_side(_into_readers(steps, outputs))


def _into_readers(steps: Sequence[Step], outputs: Collection[Node]) -> list[Step]:
    readers: dict[Node, set[Node]] = defaultdict(set)
    for node in (node for step in steps for node in nodes_of(step)):
        for view in node.operands():
            readers[view.node].add(node)
    places: list[Step | None] = list(steps)
    first_place = {node: place for place, step in enumerate(steps) for node in nodes_of(step)}
    for place in range(len(places)):
        kernel = places[place]
        if not isinstance(kernel, FusedKernel) or not _can_join(kernel):
            continue
        later = [first_place[x] for node in kernel.outputs for x in readers[node] if x not in kernel.nodes]
        if (
            not later
            or not isinstance(reader := places[min(later)], FusedKernel)
            or not _reads_in_place(reader, kernel)
        ):
            continue
        nodes = (*kernel.nodes, *reader.nodes)
        stored = [node for node in kernel.outputs if node in outputs or not readers[node] <= set(nodes)]
        joined = FusedKernel(nodes, also_stored=(*stored, *reader.also_stored))
        if _can_join(joined):
            places[place], places[min(later)] = None, joined
            first_place |= dict.fromkeys(kernel.nodes, min(later))
    return [step for step in places if step]


def _side_by_side(steps: Sequence[Step]) -> list[Step]:
    result: list[Step] = []
    for step in steps:
        last = result[-1] if result else None
        if isinstance(step, FusedKernel) and isinstance(last, FusedKernel) and _can_join(step) and _can_join(last):
            joined = FusedKernel((*last.nodes, *step.nodes), also_stored=(*last.outputs, *step.also_stored))
            is_apart = not any(view.node in last.nodes for view in step.inputs)
            if is_apart and _can_join(joined) and len({ThreadLayout.of(x).block for x in parts_of(joined)}) == 1:
                result[-1] = joined
                continue
        result.append(step)
    return result


def _can_join(kernel: FusedKernel) -> bool:
    is_small = len(kernel.nodes) <= _MOST_NODES and len(kernel.inputs) + len(kernel.outputs) <= _MOST_BUFFERS
    return is_small and not any(node.kind == "anchor" for node in kernel.nodes) and is_streamed(kernel)


def _reads_in_place(reader: FusedKernel, kernel: FusedKernel) -> bool:
    """Says whether the reader takes each of the kernel's results once, at the place that it computes itself.

    Padding may crop, and a lookup has to check all of its indices.
    """
    uses = [(node, view) for node in reader.nodes for view in node.operands() if view.node in kernel.nodes]
    crops = any(node.name == "pad" for node in reader.nodes) and any(node.kind == "lookup" for node in kernel.nodes)
    return not crops and all(view.is_whole and node.kind in ("pointwise", "row") for node, view in uses)
