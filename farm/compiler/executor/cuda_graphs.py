"""Replays a call as one CUDA graph. A small model spends most of its time launching kernels otherwise."""

from collections.abc import Callable, Hashable

import torch

from farm.compiler.graph.nodes import Node, View
from farm.compiler.graph.program import Program

Tensors = dict[Node, torch.Tensor]

# Libraries set themselves up during these calls. Also, a model whose weights change on every call is never captured.
_CALLS_BEFORE_CAPTURE = 2
_MAX_GRAPHS = 16  # each holds a copy of its inputs and outputs


def is_capturable(program: Program) -> bool:
    """Says whether the program can run as a CUDA graph.

    An operator that we do not know may wait for the device. An output that aliases an argument would alias the CUDA
    graph's copy of that argument instead.
    """
    graph = program.graph
    aliases = any(isinstance(view, View) and view.node.dtype is None for view in graph.outputs)
    unusual = aliases or program.unsupported or graph.effects or graph.leaves_device
    return graph.device.type == "cuda" and not unusual


class CudaGraphRunner:
    """Captures a call as a CUDA graph after a few plain calls, and replays it from then on.

    The graph has addresses built in, so a runner serves one set of weights, one arena and one value of each size. Other
    inputs are copied in before each replay, and the results are copied out.
    """

    def __init__(self) -> None:
        self._calls = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: Tensors = {}
        self._results: Tensors = {}

    def __call__(self, inputs: Tensors, run: Callable[[Tensors], Tensors]) -> Tensors:
        self._calls += 1
        if self._graph is None:
            changing = {node: tensor for node, tensor in inputs.items() if not node.static and torch.is_tensor(tensor)}
            dense = all(torch.empty_like(x, device="meta").stride() == x.stride() for x in changing.values())
            if self._calls <= _CALLS_BEFORE_CAPTURE or not dense:
                return run(inputs)
            with torch.inference_mode(False):  # so that they can be written in any mode
                self._inputs = {node: torch.empty_like(tensor) for node, tensor in changing.items()}
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                self._results = run(inputs | self._inputs)
            self._graph = graph
        for node, tensor in self._inputs.items():
            tensor.copy_(inputs[node])
        self._graph.replay()
        return {node: tensor.clone() for node, tensor in self._results.items()}


def runner_for(runners: dict[Hashable, CudaGraphRunner], key: Hashable) -> CudaGraphRunner:
    """Returns the runner of that key, which it adds if need be, and drops the least recently used beyond a limit.

    So sizes that keep coming back are captured, and a stream of new ones captures nothing.
    """
    runner = runners.pop(key, None) or CudaGraphRunner()
    runners[key] = runner
    for old in list(runners)[:-_MAX_GRAPHS]:
        runners.pop(old, None)
    return runner
