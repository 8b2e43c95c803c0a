"""Replays a call as one CUDA graph. A small model spends most of its time launching kernels otherwise."""

from collections import deque
from collections.abc import Callable, Hashable

import torch

from farm.compiler.graph.nodes import Node, View
from farm.compiler.graph.program import Program

Tensors = dict[Node, torch.Tensor]

# Libraries set themselves up during these calls. Also, a model whose weights change on every call is never captured.
_CALLS_BEFORE_CAPTURE = 2
_MAX_GRAPHS = 16  # each holds a copy of its inputs and outputs
# A capture waits for the device and empties torch's allocator, so a graph gives way only to sizes that have come this
# often since its own last call.
_CALLS_TO_REPLACE = 16
_MAX_REMEMBERED = 1024  # sizes that have no graph


def is_capturable(program: Program) -> bool:
    """Says whether the program can run as a CUDA graph.

    An operator that we do not know may wait for the device. An output that aliases an argument would alias the CUDA
    graph's copy of that argument instead.
    """
    graph = program.graph
    aliases = any(isinstance(view, View) and view.node.dtype is None for view in graph.outputs)
    unusual = aliases or program.unsupported or graph.effects or graph.leaves_device
    return graph.device.type == "cuda" and not unusual


class CudaGraphs:
    """Captures the calls of sizes that keep coming back as CUDA graphs, and replays them from then on.

    A graph has addresses built in, so these serve one set of weights and one arena, between two of its `moves`.
    They never run at the same time, so they share their memory, and a stream with its cuBLAS workspace.
    """

    def __init__(self, moves: int) -> None:
        self.moves = moves
        self._now = 0  # counts the calls
        self._plain_calls: dict[Hashable, deque[int]] = {}  # by sizes, when their latest calls came
        self._graphs: dict[Hashable, _Graph] = {}

    def call(self, sizes: Hashable, inputs: Tensors, run: Callable[[Tensors], Tensors]) -> Tensors:
        """Returns what `run` makes of the inputs."""
        self._now += 1
        if sizes not in self._graphs:
            if len(self._plain_calls) > _MAX_REMEMBERED:
                self._plain_calls.clear()
            calls = self._plain_calls.setdefault(sizes, deque(maxlen=_CALLS_TO_REPLACE))
            calls.append(self._now)
            if len(calls) <= _CALLS_BEFORE_CAPTURE or not _can_copy(inputs) or not self._make_room(calls):
                return run(inputs)
            self._graphs[sizes] = _Graph(inputs, run, beside=next(iter(self._graphs.values()), None))
        graph = self._graphs[sizes]
        graph.last_call = self._now
        return graph.replay(inputs)

    def _make_room(self, calls: deque[int]) -> bool:
        """Says whether there is room for another graph, after dropping one that was idle during all these calls."""
        if len(self._graphs) == _MAX_GRAPHS:
            oldest = min(self._graphs, key=lambda sizes: self._graphs[sizes].last_call)
            if len(calls) == _CALLS_TO_REPLACE and self._graphs[oldest].last_call < calls[0]:
                del self._graphs[oldest]
        return len(self._graphs) < _MAX_GRAPHS


class _Graph:
    """Holds one captured call. Inputs other than weights are copied in before each replay, and the results out."""

    def __init__(self, inputs: Tensors, run: Callable[[Tensors], Tensors], beside: "_Graph | None") -> None:
        self.last_call = 0
        with torch.inference_mode(False):  # so that they can be written in any mode
            self._inputs = {node: torch.empty_like(tensor) for node, tensor in _changing(inputs).items()}
        self._graph = torch.cuda.CUDAGraph()
        self._stream: torch.cuda.Stream = beside._stream if beside else torch.cuda.Stream()
        pool = beside._graph.pool() if beside else None
        with torch.cuda.graph(self._graph, pool, self._stream, capture_error_mode="thread_local"):
            self._results = run(inputs | self._inputs)

    def replay(self, inputs: Tensors) -> Tensors:
        for node, tensor in self._inputs.items():
            tensor.copy_(inputs[node])
        self._graph.replay()
        return {node: tensor.clone() for node, tensor in self._results.items()}


def _changing(inputs: Tensors) -> Tensors:
    return {node: tensor for node, tensor in inputs.items() if not node.static and torch.is_tensor(tensor)}


def _can_copy(inputs: Tensors) -> bool:
    """Says whether copies of the inputs would have their strides."""
    return all(torch.empty_like(x, device="meta").stride() == x.stride() for x in _changing(inputs).values())
