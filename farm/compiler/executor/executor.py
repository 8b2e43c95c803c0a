"""Runs a program's steps on torch tensors.

All memory comes from torch's allocator, so TVM's kernels and PyTorch's mix freely, on one stream and one thread pool.
Kernels check no argument, so each takes any tensor that starts at the right address, whatever its shape.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from operator import itemgetter
from typing import Any

import torch

from farm.compiler.executor.arena import Arena, ArenaPlan
from farm.compiler.executor.binding import Binder, Binding
from farm.compiler.executor.cuda_graphs import CudaGraphs, GraphPool, is_capturable
from farm.compiler.executor.early_start import EarlyStart, flag_state
from farm.compiler.executor.fixed_calls import CallStep, FixedCall, Values, native_caller
from farm.compiler.executor.kernels import looped_form
from farm.compiler.executor.weights import Weight
from farm.compiler.graph.kernel import FusedKernel, operands_of, parameter_shape
from farm.compiler.graph.nodes import Node, UntraceableError, View
from farm.compiler.graph.program import Program
from farm.compiler.graph.sizes import CallSizes, SymbolValues, is_positive, resolved, sizes_in
from farm.compiler.tir.build import BuiltFunction, Layout, Terms, usable
from farm.compiler.tir.openmp import share_torch_threads

_SYMBOLS = None  # the key of the symbols' values


class Executor:
    """Runs a program: the kernels in `compiled` through TVM, and every other step in PyTorch.

    Several threads may call it at once, since each running call has an arena of its own. A call raises UntraceableError
    before it runs anything if its sizes are too large for the kernels. A call in which a kernel would get an empty
    tensor runs in PyTorch, since TVM's code would leave an empty sum unset, and cannot launch a grid of no blocks.
    """

    def __init__(
        self,
        program: Program,
        compiled: Mapping[str, BuiltFunction],
        threads: int,
        cuda_graphs: bool,
        pool: GraphPool | None = None,
    ) -> None:
        """Executors that never run at the same time may share a `pool` for their CUDA graphs."""
        program = _taken_apart(program, compiled)
        self._program, self._compiled, self._graph, self._threads = program, compiled, program.graph, threads
        self._device = program.graph.device
        self._captures, self._pool = cuda_graphs and is_capturable(program), pool
        self._early_starts: dict[Arena, EarlyStart] = {}
        arguments = self._graph.inputs[: len(self._graph.inputs) - len(self._graph.constants)]
        self._weight_positions = [n for n, node in enumerate(arguments) if node.static]
        self._read_as_given = {x.node for step in program.steps for x in operands_of(step) if x.node.kind == "input"}
        self._returned = list(dict.fromkeys(view.node for view in self._graph.outputs if isinstance(view, View)))
        self._weights: dict[Hashable, Weight] = {}
        kernels = [kernel for kernel in program.kernels if kernel.key in compiled]
        self._read_by_tvm = {view.node for kernel in kernels for view in kernel.inputs}
        self._variables = {repr(size): size for kernel in kernels for size in kernel.variables}
        buffers = [*self._read_by_tvm, *(node for kernel in kernels for node in kernel.nodes)]
        # Kernels compute these in 32 bits.
        self._narrow = {*self._variables.values(), *sizes_in([(node.size, node.args) for node in buffers])}
        shapes = [view.shape for kernel in kernels for x in kernel.nodes for view in (x.whole, *x.operands())]
        self._may_be_zero = {size for size in sizes_in(shapes) if not is_positive(size)}
        self._uncompiled = cache(lambda: Executor(program, {}, threads, cuda_graphs=False))
        self._steps: list[CallStep] = []
        self._plan = ArenaPlan(self._add_steps(program.steps, compiled))
        self._register_weights(self._returned)
        # Every weight is watched, also one that PyTorch reads in place: a CUDA graph has its address built in.
        watched = [node for node in self._graph.inputs if node.static]
        self._binder = Binder(self._weights, watched)
        self._idle_arenas: dict[int, list[Arena]] = defaultdict(list)  # by stream
        self._positions = {node: n for n, node in enumerate(self._graph.inputs)}
        self._watched_in = _picker([self._positions[node] for node in watched])
        self._given = [x for x in self._graph.inputs if x in self._read_as_given or x in self._returned]
        self._is_fixed = self._device.type == "cpu" and not self._graph.symbols
        if self._is_fixed and kernels:
            native_caller()  # now, since the first call gives the compiler's memory back

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        if self._device.type == "cpu":
            share_torch_threads(self._threads)
            return self._call_fixed(args) if self._is_fixed else self._call(args, 0)
        if torch._C._cuda_getDevice() != self._device.index:
            with torch.cuda.device(self._device):
                return self(args)
        return self._call(args, torch._C._cuda_getCurrentRawStream(self._device.index))

    @property
    def stored_integers(self) -> dict[torch.fx.Node, View]:
        """Returns the 8-bit integers that pass from one step to another, such as quantised activations."""
        results = {*self._program.steps, *(node for kernel in self._program.kernels for node in kernel.outputs)}
        return {node: view for node, view in self._graph.integers.items() if view.node in results}

    def returning(self, views: Sequence[View]) -> "Executor":
        """Returns an executor of the same kernels and weights, whose outputs are these views of the steps' results."""
        program = replace(self._program, graph=replace(self._graph, outputs=list(views)))
        return Executor(program, self._compiled, self._threads, cuda_graphs=False)

    def _call(self, args: Sequence[Any], stream: int) -> list[Any]:
        symbols = CallSizes(self._graph.symbols.values(args))
        if any(abs(size.at(symbols)) >= 2**31 for size in self._narrow):
            raise UntraceableError("a size or a number in this call is too large for 32-bit indices")
        if not all(size.at(symbols) for size in self._may_be_zero):
            return self._uncompiled()(args)
        being_captured = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        idle = [] if being_captured else self._idle_arenas[stream]  # the caller's graph must own what it writes to
        arena = self._take_arena(idle)
        try:
            if self._captures and not being_captured:
                results = self._replay(args, symbols, arena)
            else:
                inputs = self._inputs(args)
                results = self._run(inputs, symbols, self._binder.bind(inputs), arena)
        finally:
            idle.append(arena)
        outputs = self._graph.outputs
        return [x.on(results[x.node], symbols) if isinstance(x, View) else resolved(x, symbols) for x in outputs]

    def _call_fixed(self, args: Sequence[Any]) -> list[Any]:
        """Does what `_call` does, for fixed shapes on a CPU, and touches as few objects as it can."""
        inputs, idle = (*args, *self._graph.constants) if self._graph.constants else args, self._idle_arenas[0]
        binding = self._binder.bind_sources(self._watched_in(inputs))
        arena = self._take_arena(idle)
        try:
            if not (call := binding.fixed_calls.get(arena)):
                arena.fit({})
                call = FixedCall(self._steps, arena.buffers | binding.copies, self._returned)
                binding.fixed_calls[arena] = call
            values = call.values | {node: inputs[self._positions[node]] for node in (*self._given, *binding.in_place)}
            values[_SYMBOLS] = {}
            binding.fill_in_place(values)
            _run_steps(call.steps, values)
        finally:
            idle.append(arena)
        return [x.on(values[x.node]) if isinstance(x, View) else x for x in self._graph.outputs]

    def _take_arena(self, idle: list[Arena]) -> Arena:
        try:
            return idle.pop()
        except IndexError:
            return Arena(self._plan, self._device)

    def _inputs(self, args: Sequence[Any]) -> Values:
        return dict(zip(self._graph.inputs, (*args, *self._graph.constants), strict=True))

    def _replay(self, args: Sequence[Any], symbols: SymbolValues, arena: Arena) -> Values:
        """Runs a call as a CUDA graph, once its sizes have come often enough."""
        sizes, early = tuple(symbols.values()), self._early_starts.get(arena)
        weights = [*map(args.__getitem__, self._weight_positions), *self._graph.constants]
        started = early.start(arena, sizes, args, weights) if early else None
        state = flag_state(weights)
        binding = early.unchanged_binding(state) if early else None
        if binding is None:
            binding = self._binder.bind(self._inputs(args))
            by_node = dict(zip((node for node in self._graph.inputs if node.static), weights, strict=True))
            self._early_starts[arena] = EarlyStart(binding, by_node, self._read_as_given, state)
        if started and started[0] is binding:
            return started[1]
        arena.fit(symbols)
        if not (graphs := binding.cuda_graphs.get(arena)):
            changing = [n for n, node in enumerate(self._graph.inputs) if not node.static]
            graphs = binding.cuda_graphs[arena] = CudaGraphs(changing, self._pool or GraphPool())
        graphs.follow(arena.moves)
        return graphs.call(sizes, args, lambda x: self._run(self._inputs(x), symbols, binding, arena))

    def _run(self, inputs: Values, symbols: SymbolValues, binding: Binding, arena: Arena) -> Values:
        arena.fit(symbols)
        values = arena.buffers | inputs | {key: size.at(symbols) for key, size in self._variables.items()}
        values[_SYMBOLS] = symbols
        binding.fill(values)
        _run_steps(self._steps, values)
        return {node: values[node] for node in self._returned}

    def _add_steps(
        self, steps: Sequence[FusedKernel | Node], compiled: Mapping[str, BuiltFunction]
    ) -> list[tuple[dict[Hashable, Layout], list[Hashable]]]:
        """Adds a function for each step, and returns the lifetimes of the buffers, as `ArenaPlan` takes them."""
        last_reader = {view.node: step for step in steps for view in operands_of(step)}
        lifetimes, in_arena = [], set()
        for step in steps:
            written: dict[Hashable, Layout] = {}
            scratch: list[Hashable] = []
            if isinstance(step, FusedKernel) and (built := compiled.get(step.key)):
                written = {(step, n): scratch_layout(layout, step) for n, layout in enumerate(built.scratch)}
                scratch = list(written)
                made = self._in_tvm(step, built, scratch)
                for result in step.outputs:
                    if result not in self._returned:  # a returned tensor must outlive the next call
                        written[result] = Layout(result.shape, result.dtype)
                        in_arena.add(result)
            else:
                made = self._in_pytorch(step, step.output if isinstance(step, FusedKernel) else step)
            operands = {view.node for view in operands_of(step)}
            last_read = [node for node in operands if last_reader[node] is step and node not in self._returned]
            lifetimes.append((written, [*scratch, *last_read]))
            # Dropping a tensor that PyTorch allocated gives its memory back before the call ends.
            self._steps.append(made._replace(released=[x for x in last_read if x not in in_arena and not x.static]))
        return lifetimes

    def _in_tvm(self, kernel: FusedKernel, built: BuiltFunction, scratch: list[Hashable]) -> CallStep:
        """Returns the step that calls a built kernel on a call's values, and registers the kernel's weights."""
        keys: list[Hashable] = [repr(size) for size in kernel.variables]
        for n, view in enumerate(kernel.inputs):
            if view.node.static:
                shape = (view.node.size,) if view.sizes else parameter_shape(view)
                keys.append(len(self._weights))
                self._weights[keys[-1]] = Weight(view.node, shape, built.packers.get(n))
            else:
                keys.append(view.node)
        device, batched = self._device, looped_form(kernel, self._program.device)
        function = batched.looped(built.main) if batched else built.main
        keys += [*kernel.outputs, *scratch]
        arguments, returned = itemgetter(*keys), [node for node in kernel.outputs if node in self._returned]
        if not returned:
            return CallStep(lambda values: function(*arguments(values)), keys, kernel=function)

        def run(values: Values) -> None:
            for node in returned:
                values[node] = torch.empty(resolved(node.shape, values[_SYMBOLS]), dtype=node.dtype, device=device)
            function(*arguments(values))

        return CallStep(run, keys)

    def _in_pytorch(self, step: FusedKernel | Node, result: Node) -> CallStep:
        """Returns the step that evaluates a kernel or a node in PyTorch, and registers its weights."""
        self._register_weights(operands := [view.node for view in operands_of(step)])
        evaluate, is_read_by_tvm = step.evaluator(), result in self._read_by_tvm

        def run(values: Values) -> None:
            value = evaluate(values.__getitem__, values[_SYMBOLS])
            values[result] = usable(value) if is_read_by_tvm else value

        return CallStep(run, operands, in_pytorch=True)

    def _register_weights(self, nodes: Sequence[Node]) -> None:
        """Has the nodes that are computed from weights alone prepared ahead of time, for PyTorch to read."""
        self._weights |= {node: Weight(node) for node in nodes if node.static and node.kind != "input"}


def scratch_layout(layout: Layout, kernel: FusedKernel) -> Layout:
    """Returns the layout of a kernel's scratch buffer, with its run-time extents in the symbols of the graph."""

    def size(terms: Terms) -> Any:
        return sum(math.prod([kernel.variables[n] for n in factors], start=factor) for factor, *factors in terms)

    return Layout(tuple(x if isinstance(x, int) else size(x) for x in layout.shape), layout.dtype)


def _run_steps(steps: Sequence[CallStep], values: Values) -> None:
    for step in steps:
        step.run(values)
        for node in step.released:
            del values[node]


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Returns the function that takes the items at these positions. `itemgetter` would not wrap a single one."""
    return itemgetter(*positions) if len(positions) > 1 else lambda items: [items[n] for n in positions]


def _taken_apart(program: Program, compiled: Mapping[str, BuiltFunction]) -> Program:
    """Replaces each kernel that has several results and no code with its nodes, which PyTorch runs one by one."""
    apart: dict[Any, Any] = {x: x.nodes for x in program.kernels if x.also_stored and x.key not in compiled}
    return replace(program, steps=[x for step in program.steps for x in apart.get(step, [step])]) if apart else program
