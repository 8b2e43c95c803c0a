"""Writes a program as a Relax function that calls its kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from farm.compiler.executor.weights import Weight
from farm.compiler.graph.kernel import FusedKernel, parameter_shape
from farm.compiler.graph.nodes import Node, Shape, View
from farm.compiler.graph.program import Program
from farm.compiler.graph.scalars import dtype_name
from farm.compiler.tir.build import Packer
from farm.compiler.tir.packing import Scheduled
from farm.errors import InputError
from farm.results.executable.indices import emit_check, index_ranges

_OPAQUE = 8  # the op_pattern that keeps Relax from fusing a kernel with others


@dataclass(frozen=True)
class Interface:
    """Describes what an executable takes and returns, in terms of its graph."""

    inputs: Sequence[tuple[Node | None, torch.Tensor]]  # each with its example. An unused input has no node.
    fixed: Mapping[Node, torch.Tensor]  # the values of the graph's inputs, from which weights are computed
    outputs: Sequence[View]


@dataclass
class _Writer:
    """Holds the Relax value of each node and weight while `main` is being written."""

    interface: Interface
    embeds: bool  # whether weights become constants, and not parameters of `main`
    builder: relax.BlockBuilder = field(default_factory=relax.BlockBuilder)
    values: dict[Node, Any] = field(default_factory=dict)
    weights: dict[Weight, Any] = field(default_factory=dict)
    parameters: dict[relax.Var, Any] = field(default_factory=dict)

    def argument(self, view: View, packer: Packer | None) -> Any:
        """Returns the Relax value for a kernel's input. A weight is computed and packed here, once."""
        node, shape = view.node, parameter_shape(view)
        if node in self.values:
            return self.reshaped(self.values[node], shape)
        weight = Weight(node, shape, packer)
        if weight not in self.weights:
            tensor = tvm.runtime.from_dlpack(weight.compute(self.interface.fixed))
            if self.embeds:
                self.weights[weight] = relax.const(tensor)
            else:
                self.weights[weight] = _variable(f"{len(self.parameters)}", tensor.shape, str(tensor.dtype))
                self.parameters[self.weights[weight]] = tensor
        return self.weights[weight]

    def reshaped(self, value: Any, shape: Shape) -> Any:
        same = tuple(int(extent) for extent in value.ty.shape) == shape
        return value if same else self.builder.emit(relax.op.reshape(value, shape))


def relax_module(
    program: Program, interface: Interface, schedule: Callable[[FusedKernel], Scheduled], embeds: bool
) -> tuple[tvm.IRModule, list[Any]]:
    """Returns the module, and the packed weights that its `main` takes after the inputs.

    With `embeds`, the weights are constants in the module, and that list is empty. Raises InputError for a step that
    only PyTorch can run.
    """
    writer = _Writer(interface, embeds)
    builder = writer.builder
    inputs = [_variable(f"input{n}", x.shape, dtype_name(x.dtype)) for n, (_, x) in enumerate(interface.inputs)]
    given = {node: variable for (node, _), variable in zip(interface.inputs, inputs, strict=True)}
    functions: dict[str, tuple[Any, dict[int, Packer]]] = {}
    ranges = list(
        dict.fromkeys(x for kernel in program.kernels if kernel.is_lookup for x in index_ranges(kernel.output))
    )
    with builder.function("main", pure=not ranges):
        with builder.dataflow():
            for step in program.steps:
                if isinstance(step, Node):
                    if step.name != "input":
                        raise InputError(f"{step.name} has no TVM form, so the model cannot run without PyTorch")
                    if step.args[0].node in given:
                        writer.values[step] = given[step.args[0].node]
                    continue
                if step.key not in functions:
                    func, packs = schedule(step)
                    func = _in_root_block(func).without_attr("global_symbol").without_attr("layout_free_buffers")
                    func = func.with_attrs({"tirx.is_scheduled": True, "op_pattern": _OPAQUE})
                    packers = {n: _host_packer(pack) for n, pack in packs.items()}
                    functions[step.key] = builder.add_func(func, step.name), packers
                function, packers = functions[step.key]
                arguments = [writer.argument(view, packers.get(n)) for n, view in enumerate(step.inputs)]
                result = relax.TensorType(step.output.shape or (1,), dtype_name(step.output.dtype))
                writer.values[step.output] = builder.emit(relax.call_tir(function, arguments, result))
            outputs = [writer.reshaped(writer.values[view.node], view.shape) for view in interface.outputs]
            returned = builder.emit_output(outputs[0] if len(outputs) == 1 else relax.Tuple(outputs))
            indices = [x.indices.node for x in ranges]
            buffers = [builder.emit_output(writer.reshaped(writer.values[node], (node.size,))) for node in indices]
        for bounds, buffer in zip(ranges, buffers, strict=True):
            emit_check(builder, bounds, buffer)
        builder.emit_func_output(returned, [*inputs, *writer.parameters])
    return builder.get(), list(writer.parameters.values())


def _variable(name: str, shape: Sequence[int], dtype: str) -> relax.Var:
    return relax.Var(name, relax.TensorType(list(shape), dtype))


def _in_root_block(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Gives the function a root block, which Relax's passes expect. A hand-scheduled kernel has only loops."""
    if isinstance(func.body, s_tir.SBlockRealize):
        return func
    return func.with_body(s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", func.body)))


def _host_packer(pack: tirx.PrimFunc) -> Packer:
    """Builds a packing function as serial code for this CPU, which may lack the model's device or instructions."""

    def serial(loop: tirx.For) -> tirx.For:
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    plain = tvm_ffi.structural_map(pack, (tirx.For, serial), order="post")
    return Packer.of(pack, tirx.build(plain, "llvm"))
