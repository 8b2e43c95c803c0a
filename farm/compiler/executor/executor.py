"""Runs a program's steps on torch tensors.

All memory comes from torch's allocator, so TVM's kernels and PyTorch's mix freely, on one stream and one thread pool.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch

from farm.compiler.executor.arena import ArenaPlan
from farm.compiler.executor.binding import Binder, Binding
from farm.compiler.executor.cuda_graphs import CudaGraphRunner, is_capturable
from farm.compiler.executor.weights import Weight
from farm.compiler.graph.kernel import FusedKernel, parameter_shape
from farm.compiler.graph.nodes import Node, Shape, View
from farm.compiler.graph.program import Program
from farm.compiler.tir.build import BuiltFunction, Layout, usable
from farm.compiler.tir.openmp import share_torch_threads

# The tensors of one call. A node's result is under the node, and its view in the shape of a kernel's parameter under
# (node, shape). A weight that is prepared for a kernel is under a number, and a scratch buffer under (kernel, number).
Values = dict[Any, Any]


class Executor:
    """Runs a program: the kernels in `compiled` through TVM, and every other step in PyTorch.

    Several threads may call it at once, since each running call has an arena of its own.
    """

    def __init__(
        self, program: Program, compiled: Mapping[str, BuiltFunction], threads: int, cuda_graphs: bool
    ) -> None:
        self._graph, self._threads = program.graph, threads
        self._device = program.graph.device
        self._captures = cuda_graphs and is_capturable(program)
        self._returned = list(dict.fromkeys(view.node for view in self._graph.outputs if isinstance(view, View)))
        self._weights: dict[Hashable, Weight] = {}
        self._shapes: dict[Node, set[Shape]] = defaultdict(set)  # in which TVM's kernels take each node
        # Each step's function, and the values that can be dropped after it.
        self._steps: list[tuple[Callable[[Values], None], list[Any]]] = []
        self._plan = ArenaPlan(self._add_steps(program.steps, compiled))
        self._register_weights(self._returned)
        # Every weight is watched, also one that PyTorch reads in place: a CUDA graph has its address built in.
        self._binder = Binder(self._weights, [node for node in self._graph.inputs if node.static])
        self._idle_arenas: dict[int, list[Values]] = defaultdict(list)  # by stream

    def __call__(self, args: Sequence[torch.Tensor]) -> list[Any]:
        if self._device.type == "cpu":
            share_torch_threads(self._threads)
            return self._call(args, 0)
        with torch.cuda.device(self._device):
            return self._call(args, torch.cuda.current_stream().cuda_stream)

    def _call(self, args: Sequence[torch.Tensor], stream: int) -> list[Any]:
        inputs = dict(zip(self._graph.inputs, (*args, *self._graph.constants), strict=True))
        binding, idle = self._binder.bind(inputs), self._idle_arenas[stream]
        being_captured = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if being_captured:
            idle = []  # the caller's graph must own the memory that it writes to
        try:
            arena = idle.pop()
        except IndexError:
            arena = self._new_arena()
        try:
            if self._captures and not being_captured:
                cuda_graph = binding.cuda_graphs.setdefault(id(arena), CudaGraphRunner())
                results = cuda_graph(inputs, lambda fixed: self._run(fixed, binding, arena))
            else:
                results = self._run(inputs, binding, arena)
        finally:
            idle.append(arena)
        return [x.on(results[x.node]) if isinstance(x, View) else x for x in self._graph.outputs]

    def _run(self, inputs: Values, binding: Binding, arena: Values) -> Values:
        values = arena | inputs
        binding.fill(values)
        for step, released in self._steps:
            step(values)
            for key in released:
                values.pop(key, None)
        return {node: values[node] for node in self._returned}

    def _new_arena(self) -> Values:
        arena: Values = self._plan.allocate(self._device)
        for node in self._shapes.keys() & arena.keys():
            arena |= {(node, shape): arena[node].view(shape) for shape in self._shapes[node]}
        return arena

    def _add_steps(
        self, steps: Sequence[FusedKernel | Node], compiled: Mapping[str, BuiltFunction]
    ) -> list[tuple[dict[Hashable, Layout], list[Hashable]]]:
        """Adds a function for each step, and returns the lifetimes of the buffers, as `ArenaPlan` takes them."""
        last_reader = {view.node: step for step in steps for view in _operands(step)}
        for step in steps:
            if isinstance(step, FusedKernel) and step.key in compiled:
                for view in step.inputs:
                    self._shapes[view.node].add(parameter_shape(view))
                self._shapes[step.output].add(step.output.shape or (1,))
        lifetimes, in_arena = [], set()
        for step in steps:
            result = step.output if isinstance(step, FusedKernel) else step
            written: dict[Hashable, Layout] = {}
            scratch: list[Hashable] = []
            if isinstance(step, FusedKernel) and (built := compiled.get(step.key)):
                written = {(step, n): layout for n, layout in enumerate(built.scratch)}
                scratch = list(written)
                run = self._in_tvm(step, built, scratch)
                if result not in self._returned:  # a returned tensor must outlive the next call
                    written[result] = Layout(result.shape, result.dtype)
                    in_arena.add(result)
            else:
                run = self._in_pytorch(step, result)
            operands = {view.node for view in _operands(step)}
            last_read = [node for node in operands if last_reader[node] is step and node not in self._returned]
            lifetimes.append((written, [*scratch, *last_read]))
            # Dropping a tensor that PyTorch allocated gives its memory back before the call ends.
            released = [node for node in last_read if node not in in_arena and not node.static]
            views = [(node, shape) for node in released for shape in self._shapes[node]]
            self._steps.append((run, [*released, *views]))
        return lifetimes

    def _in_tvm(self, kernel: FusedKernel, built: BuiltFunction, scratch: list[Hashable]) -> Callable[[Values], None]:
        """Returns the function that calls a built kernel on a call's values, and registers the kernel's weights."""
        keys: list[Hashable] = []
        for n, view in enumerate(kernel.inputs):
            if view.node.static:
                number = len(self._weights)
                self._weights[number] = Weight(view.node, parameter_shape(view), built.packers.get(n))
                keys.append(number)
            else:
                keys.append((view.node, parameter_shape(view)))
        output, function, device = kernel.output, built.main, self._device
        keys += [(output, output.shape or (1,)), *scratch]
        arguments = itemgetter(*keys)
        if output not in self._returned:
            return lambda values: function(*arguments(values))
        shapes = self._shapes[output]

        def run(values: Values) -> None:
            _store(values, output, torch.empty(output.shape, dtype=output.dtype, device=device), shapes)
            function(*arguments(values))

        return run

    def _in_pytorch(self, step: FusedKernel | Node, result: Node) -> Callable[[Values], None]:
        """Returns the function that evaluates a step in PyTorch, and registers the step's weights."""
        self._register_weights([view.node for view in _operands(step)])
        shapes = self._shapes[result]
        return lambda values: _store(values, result, step.evaluate(values.__getitem__), shapes)

    def _register_weights(self, nodes: Sequence[Node]) -> None:
        """Has the nodes that are computed from weights alone prepared ahead of time, for PyTorch to read."""
        self._weights |= {node: Weight(node) for node in nodes if node.static and node.kind != "input"}


def _operands(step: FusedKernel | Node) -> list[View]:
    return step.inputs if isinstance(step, FusedKernel) else step.operands()


def _store(values: Values, node: Node, result: Any, shapes: set[Shape]) -> None:
    """Stores a node's result, and a view of it in each of the `shapes` in which TVM's kernels take it."""
    values[node] = result = usable(result) if shapes else result
    for shape in shapes:
        values[node, shape] = result.view(shape)
