"""Writes a CPU kernel with several results, which takes each row through all its nodes while the row is in L1.

`graph/quantising.py` makes such kernels. Each node is a matrix, or has one value for each row. The loops are:

    for thread:                      in parallel
      for row:                       of an even share
        for each reduction:
          for vector:                a *pass* along the row
            compute the nodes that are waiting, and store those that are results or that a later pass reads
            add to the partial results
          compute the nodes that have one value for the row
        for vector:                  the last pass
          compute the other nodes, and prefetch the next row
"""

from collections.abc import Callable
from functools import partial

import torch
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from farm.compiler.graph import scalars
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.nodes import Node, View
from farm.compiler.graph.operands import Index, LazyValue, Operands
from farm.compiler.graph.primfunc import written_function
from farm.compiler.graph.scalars import Expr, constant, dtype_name, like, working_dtype
from farm.compiler.graph.variables import in_tir, shape_in_tir
from farm.compiler.schedules.cpu.machine import MIN_PARALLEL_WORK, CpuSpec
from farm.compiler.templates.online_softmax import across_lanes
from farm.compiler.templates.packing import CACHE_LINE
from farm.compiler.templates.register_tile import in_sized_vectors, named, prefetch, share_of, temporary
from farm.compiler.templates.values import TemplateValues, declared, widened


def row_passes_function(kernel: FusedKernel, machine: CpuSpec) -> tirx.PrimFunc:
    """Returns the kernel's function. A kernel with variables must be `generic`."""
    return _RowWriter(kernel, machine).function()


class _RowWriter:
    """Writes the loops that this module describes."""

    def __init__(self, kernel: FusedKernel, machine: CpuSpec) -> None:
        self._kernel, self._values = kernel, TemplateValues(kernel, machine)
        self._operands = Operands(kernel.nodes, self._values.read)
        self._rows, self._length = kernel.output.shape
        # A step takes several registers, whose partial results do not wait for each other.
        self._lanes = machine.lanes(4) * machine.registers // 8
        is_small = isinstance(self._rows, int) and (self._rows == 1 or kernel.output.size < MIN_PARALLEL_WORK)
        self._threads = 1 if is_small else machine.cores
        further = {x: declared(shape_in_tir(x.shape), dtype_name(x.dtype), "also") for x in kernel.also_stored}
        self._results = further | {kernel.output: self._values.output}
        self._waiting: dict[Node, LazyValue] = {}  # the matrices that the next pass computes

    def function(self) -> tirx.PrimFunc:
        kernel, threads = self._kernel, self._threads
        with IRBuilder() as builder, (T.parallel if threads > 1 else T.serial)(threads) as thread:
            held = (node for node in _read_in_later_passes(kernel) if node not in self._results)
            self._held = {node: temporary(self._length, dtype=working_dtype(node.dtype)) for node in held}
            # TVM would put a bound value's expression in each of its uses, which along a chain takes it hours.
            self._registers = {
                node: temporary(min(node.shape[1], self._lanes), dtype=working_dtype(node.dtype))
                for node in kernel.nodes
            }
            first, end = share_of(thread, threads, tirx.convert(in_tir(self._rows)))
            with T.serial(end - first) as number:
                self._row = named(first + number)
                for node in kernel.nodes:
                    self._add(node)
                self._pass(prefetches=True)
        return written_function(self._values, builder.get(), [self._results[x] for x in kernel.also_stored])

    def _add(self, node: Node) -> None:
        """Computes a node that has one value for the row, and leaves a matrix for the next pass."""
        if node.kind == "pointwise":
            value: LazyValue = partial(self._pointwise, node)
        else:
            value = self._normalised(*node.args) if node.name == "layer_norm" else self._reduction(node)
        if node.shape[1] == 1:
            self._compute(node, value, [self._row, 0], 1)
        else:
            self._waiting[node] = value

    def _pointwise(self, node: Node, index: Index) -> Expr:
        return self._values.expressions.value_of(node)(index)

    def _compute(self, node: Node, value: LazyValue, index: Index, lanes: int) -> None:
        """Makes the node's value known, and stores it if need be. Its readers see a result as that is stored."""
        registers, lane = self._registers[node], index[1] % lanes
        T.buffer_store(registers, value(index), [lane])
        result = registers[lane]
        if node.dtype in scalars.HALF_PRECISION and (node in self._results or node.shape[1] == 1):
            T.buffer_store(registers, scalars.rounded(result, node.dtype), [lane])
        self._values.known[node] = lambda _: result
        if node in self._held:
            T.buffer_store(self._held[node], result, [index[1]])
        elif node in self._results:
            stored = scalars.reinterpret("uint32", result) >> 16 if node.dtype == torch.bfloat16 else result
            T.buffer_store(self._results[node], stored.astype(str(self._results[node].dtype)), list(index))

    def _pass(self, add_terms: Callable[[Index, int], None] | None = None, *, prefetches: bool = False) -> None:
        """Goes along the row once, and computes the waiting nodes."""

        def step(column: Expr, lanes: int) -> None:
            for node, value in self._waiting.items():
                self._compute(node, value, [self._row, column], lanes)
            if add_terms:
                add_terms([self._row, column], lanes)

        whole = self._length // self._lanes
        with T.serial(whole) as vector:
            if prefetches:
                self._prefetch_next_row(vector * self._lanes)
            with T.vectorized(self._lanes) as lane:
                step(vector * self._lanes + lane, self._lanes)
        done = whole * self._lanes
        in_sized_vectors(self._length - done, self._lanes, lambda column, lanes: step(done + column, lanes))
        self._values.known |= {node: partial(self._load, node) for node in self._waiting}
        self._waiting = {}

    def _load(self, node: Node, index: Index) -> Expr:
        if node in self._held:
            return self._held[node][index[1]]
        return widened(self._results[node][tuple(index)], node.dtype).astype(working_dtype(node.dtype))

    def _prefetch_next_row(self, column: Expr) -> None:
        """Fetches one step's part of each input matrix, which other cores have probably just written."""
        for view in (x for x in self._kernel.inputs if len(x.strides) == 2 and all(x.strides)):
            for start in range(0, self._lanes, CACHE_LINE // view.dtype.itemsize):
                prefetch(self._values.element(view, [self._row + 1, column + start]))

    def _reduced(self, term: LazyValue, combine: Callable[[Expr, Expr], Expr], start: Expr) -> Expr:
        """Combines the row's terms in a pass, in which each lane has a partial result."""
        partials = temporary(self._lanes, dtype=scalars.dtype_of(start))
        with T.vectorized(self._lanes) as lane:
            T.buffer_store(partials, start, [lane])

        def add_terms(index: Index, lanes: int) -> None:
            T.buffer_store(partials, combine(partials[index[1] % lanes], term(index)), [index[1] % lanes])

        self._pass(add_terms)
        return T.Bind(across_lanes(combine, partials[tirx.Ramp(0, 1, self._lanes)]))

    def _sum(self, term: LazyValue) -> Expr:
        return self._reduced(term, tirx.Add, constant(0, "float32"))

    def _reduction(self, node: Node) -> LazyValue:
        """Computes a sum, a mean, a maximum or a minimum, as `compute.py` does."""
        x = node.args[0]
        if node.name in ("sum", "mean"):
            total = self._sum(partial(self._read, x))
            return lambda _: total if node.name == "sum" else total * like(total, 1 / self._length)
        sign = constant(-1 if node.name == "amin" else 1, "float32")
        # Without a sign, a float's bits already order as it does.
        is_magnitude = node.name == "amax" and x.node.name == "abs" and x.node in self._kernel.nodes
        key = partial(scalars.reinterpret, "int32") if is_magnitude else scalars.sort_key
        largest = self._reduced(lambda i: key(self._read(x, i) * sign), tirx.max, tirx.min_value("int32"))
        return lambda _: scalars.from_sort_key(largest, "float32") * sign

    def _normalised(self, x: View, weight: View | None, bias: View | None, epsilon: float) -> LazyValue:
        """Takes a layer norm's two passes: for the mean, and then for the squared deviations from it."""
        share = constant(1 / self._length, "float32")
        mean = T.Bind(self._sum(partial(self._read, x)) * share)

        def square(index: Index) -> Expr:
            centred = T.Bind(self._read(x, index) - mean)
            return centred * centred

        factor = T.Bind(like(mean, 1) / tirx.sqrt(self._sum(square) * share + like(mean, epsilon)))

        def normalised(index: Index) -> Expr:
            value = (self._read(x, index) - mean) * factor
            value = value * self._read(weight, index[1:]) if weight else value
            return value + self._read(bias, index[1:]) if bias else value

        return normalised

    def _read(self, view: View, index: Index) -> Expr:
        return self._operands.read(view)(index)


def _read_in_later_passes(kernel: FusedKernel) -> list[Node]:
    """Returns the matrices that are read after the pass that computes them."""
    passes, count = {}, 0
    for node in kernel.nodes:
        passes[node] = count + (node.name == "layer_norm")  # which reads its operand again after its sums
        count += node.kind == "row"
    later = {x.node for node in kernel.nodes for x in node.operands() if passes.get(x.node, count) < passes[node]}
    return [node for node in kernel.nodes if node in later and node.shape[1] > 1]
