"""Writes programs as Relax functions that call their kernels."""

import hashlib
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import tvm
from tvm import relax, tirx

from farm.compiler.executor.weights import Weight
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.nodes import Node, Shape, View
from farm.compiler.graph.per_item import per_item
from farm.compiler.graph.program import Program
from farm.compiler.graph.scalars import dtype_name
from farm.compiler.graph.sizes import Size
from farm.compiler.tir.build import Packer
from farm.compiler.tir.packing import Scheduled
from farm.errors import InputError
from farm.hardware.classes import HardwareClass
from farm.records.types import Candidate
from farm.results.executable.expressions import in_variables
from farm.results.executable.functions import buffer_shapes, for_relax, item_form, kernel_function
from farm.results.executable.indices import emit_check, index_ranges
from farm.results.executable.scans import is_scan, scan_function


@dataclass(frozen=True)
class Interface:
    """Describes what an executable takes and returns, in terms of its graph."""

    inputs: Sequence[tuple[Node | None, torch.Tensor]]  # each with its example. An unused input has no node.
    fixed: Mapping[Node, torch.Tensor]  # the values of the graph's inputs, from which weights are computed
    outputs: Sequence[View]
    symbols: Mapping[str, Any]  # each of the graph's symbols, as a SymPy expression in the ranged arguments


@dataclass
class ModuleWriter:
    """Holds what all functions of a module share, which is the kernels and one copy of each packed weight."""

    schedule: Callable[[FusedKernel, Candidate | None], Scheduled]
    candidates: Mapping[str, Candidate]  # of the kernels that have winners, by key
    hardware: HardwareClass  # that it is built for
    embeds: bool  # whether weights become constants, and not parameters of `main`
    builder: relax.BlockBuilder = field(default_factory=relax.BlockBuilder)
    weights: list[Any] = field(default_factory=list)  # TVM's tensors
    _numbers: dict[Hashable, int] = field(default_factory=dict)
    _functions: dict[str, tuple[Any, dict[int, Packer]]] = field(default_factory=dict)

    def function(self, kernel: FusedKernel) -> tuple[Any, dict[int, Packer]]:
        """Returns the name of the kernel's function in the module, and its packers."""
        if kernel.key not in self._functions:
            batched = item_form(kernel, self.hardware)
            # The winner of a kernel that has a form for one item is that form's.
            candidate = self.candidates.get(kernel.key) if batched or not per_item(kernel) else None
            func, packers = kernel_function(kernel, batched, lambda x: self.schedule(x, candidate))
            self._functions[kernel.key] = self.builder.add_func(func, kernel.name), packers
        return self._functions[kernel.key]

    def weight_number(self, tensor: torch.Tensor) -> int:
        """Adds a prepared weight, unless one has the same contents, and returns its place among the `weights`."""
        contents = hashlib.sha256(tensor.view(-1).view(torch.uint8).numpy()).digest()
        number = self._numbers.setdefault((contents, tensor.dtype), len(self.weights))
        if number == len(self.weights):
            self.weights.append(tvm.runtime.from_dlpack(tensor))
        return number

    def weight_value(self, number: int) -> Any:
        """Returns a weight as a constant, or as a new parameter."""
        tensor = self.weights[number]
        return relax.const(tensor) if self.embeds else variable(str(number), tensor.shape, str(tensor.dtype))

    def finished(self) -> tuple[tvm.IRModule, list[Any]]:
        """Returns the module, and the packed weights that its `main` takes after the inputs."""
        return self.builder.get(), [] if self.embeds else self.weights


@dataclass
class GraphWriter:
    """Writes one program into the current function, and holds the Relax value of each of its nodes and weights."""

    module: ModuleWriter
    program: Program
    interface: Interface
    variables: Mapping[str, Any] = field(default_factory=dict)  # the function's own, for each ranged argument
    weights: dict[int, Any] = field(default_factory=dict)  # those that it reads, by their number in the module
    _values: dict[Node, Any] = field(default_factory=dict)
    _numbers: dict[Weight, int] = field(default_factory=dict)
    _arguments: dict[Size, Any] = field(default_factory=dict)

    @property
    def parameters(self) -> dict[int, relax.Var]:
        """Returns the weights that the function has to take as parameters."""
        return {} if self.module.embeds else self.weights

    def write(self, inputs: Sequence[relax.Var]) -> Any:
        """Emits the program, and returns its result. Raises InputError for a step that only PyTorch can run."""
        builder = self.module.builder
        given = {node: value for (node, _), value in zip(self.interface.inputs, inputs, strict=True)}
        lookups = [kernel.output for kernel in self.program.kernels if kernel.is_lookup]
        ranges = list(dict.fromkeys(x for lookup in lookups for x in index_ranges(lookup)))
        with builder.dataflow():
            for step in self.program.steps:
                if isinstance(step, FusedKernel):
                    self._call(step)
                elif is_scan(step):
                    self._scan(step, given)
                elif step.name not in ("input", "alias"):  # only another of PyTorch's steps reads an alias
                    sizes = " for a range of sizes" if step.sizes else ""
                    raise InputError(f"{step.name} has no TVM form{sizes}, so the model cannot run without PyTorch")
                elif step.name == "input" and step.args[0].node in given:
                    self._values[step] = given[step.args[0].node]
            outputs = [self._buffer(view.node, view.shape) for view in self.interface.outputs]
            returned = builder.emit_output(outputs[0] if len(outputs) == 1 else relax.Tuple(outputs))
            buffers = [builder.emit_output(self._buffer(x.indices.node, (x.indices.node.size,))) for x in ranges]
        for bounds, buffer in zip(ranges, buffers, strict=True):
            emit_check(builder, bounds, buffer, self._value_of)
        return returned

    def _call(self, kernel: FusedKernel) -> None:
        function, packers = self.module.function(kernel)
        shapes = buffer_shapes(kernel, item_form(kernel, self.module.hardware))
        for size in kernel.variables:
            if size not in self._arguments:
                self._arguments[size] = self.module.builder.emit(self._value_of(size).astype("int32"))
        arguments = [self._arguments[size] for size in kernel.variables]
        arguments += [self._buffer(view.node, shapes[n], packers.get(n)) for n, view in enumerate(kernel.inputs)]
        results = zip(kernel.outputs, shapes[len(kernel.inputs) :], strict=True)
        kinds = [relax.TensorType(list(map(self._value_of, shape)), dtype_name(x.dtype)) for x, shape in results]
        emit = self.module.builder.emit
        result = emit(relax.call_tir(function, arguments, kinds if kernel.also_stored else kinds[0]))
        for n, node in enumerate(kernel.outputs):
            self._values[node] = emit(relax.TupleGetItem(result, n)) if kernel.also_stored else result

    def _scan(self, node: Node, given: Mapping[Node | None, Any]) -> None:
        source = node.args[0]
        if source.dtype is None:  # an input as the caller gave it, or an alias of one
            whole, *place = source.node.args if source.node.name == "alias" else (source,)
            if (value := given.get(whole.node)) is None:
                raise InputError(f"{node.name} has no TVM form for a part of a weight whose size has a range")
            buffer = next(x for x in self.program.graph.nodes if x.name == "input" and x.args[:1] == (whole,))
            self._values[buffer], source = value, View.of(buffer, *place) if place else buffer.whole
        func, sizes = scan_function(node, source, self.module.hardware.kind)
        function = self.module.builder.add_func(for_relax(func), "cumsum")
        arguments = [*map(self._value_of, sizes), self._buffer(source.node, (source.node.size,))]
        kind = relax.TensorType([self._value_of(node.size)], dtype_name(node.dtype))
        self._values[node] = self.module.builder.emit(relax.call_tir(function, arguments, kind))

    def _buffer(self, node: Node, shape: Shape, packer: Packer | None = None) -> Any:
        """Returns the Relax value of a node's buffer. A weight is computed and packed here, once."""
        if node in self._values:
            return self._reshaped(self._values[node], shape)
        weight = Weight(node, shape, packer)
        if weight not in self._numbers:
            self._numbers[weight] = self.module.weight_number(weight.compute(self.interface.fixed))
        number = self._numbers[weight]
        if number not in self.weights:
            self.weights[number] = self.module.weight_value(number)
        return self._reshaped(self.weights[number], packer.layout.shape if packer else shape)

    def _reshaped(self, value: Any, shape: Shape) -> Any:
        extents = relax.ShapeExpr(list(map(self._value_of, shape)))
        if str(value.ty.shape) == str(extents):
            return value
        # Relax copies for a reshape that it cannot prove to keep the order, which may be so with variables.
        reshape = relax.op.memory.view if self.variables else relax.op.reshape
        return self.module.builder.emit(reshape(value, extents))

    def _value_of(self, size: Any) -> Any:
        """Returns an int or a `Size` as an expression in the function's variables."""
        if not isinstance(size, Size):
            return tirx.IntImm("int64", size)
        terms = (math.prod((self.interface.symbols[x.name] for x in symbols), start=n) for symbols, n in size.terms)
        return in_variables(sum(terms), self.variables)


def fixed_module(writer: ModuleWriter, program: Program, interface: Interface) -> tuple[tvm.IRModule, list[Any]]:
    """Returns a module whose `main` runs the program at its examples' shapes, and the parameters that it takes."""
    graph = GraphWriter(writer, program, interface)
    inputs = [variable(f"input{n}", x.shape, dtype_name(x.dtype)) for n, (_, x) in enumerate(interface.inputs)]
    with writer.builder.function("main", pure=not any(kernel.is_lookup for kernel in program.kernels)):
        writer.builder.emit_func_output(graph.write(inputs), [*inputs, *graph.parameters.values()])
    return writer.finished()


def variable(name: str, shape: Sequence[Any], dtype: str) -> relax.Var:
    return relax.Var(name, relax.TensorType(list(shape), dtype))
