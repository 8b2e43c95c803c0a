"""Writes a fused kernel as a TVM function, whose parameters are the kernel's variables, its inputs and its output."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import tvm_ffi
from tvm import te, tirx

from farm.compiler.graph import winograd
from farm.compiler.graph.compute import NodeExpressions
from farm.compiler.graph.kernel import HAND_SCHEDULED, FusedKernel, parameter_shape
from farm.compiler.graph.nodes import Node, View, map_views
from farm.compiler.graph.operands import Index, LazyValue, Operands
from farm.compiler.graph.scalars import Expr, dtype_name, like, opaque, with_plain_nan, working_dtype
from farm.compiler.graph.variables import in_tir, shape_in_tir
from farm.compiler.tir.workloads import SPLITS_FLOAT32

_ATTRIBUTES = {"global_symbol": "main", "tirx.noalias": True, "s_tir": True}


def prim_func(kernel: FusedKernel, device: str, *, subnormal_softmax: bool = True) -> tirx.PrimFunc:
    """Returns the function for a kind of device. It is unscheduled, unless the kernel is hand-scheduled.

    A kernel with variables must be `generic`. Raises OverflowError if a tensor is too large for 32-bit indices.
    `subnormal_softmax` is for `keyed_functions`.
    """
    if kernel.is_hand_scheduled:
        return _winograd_transform(kernel)
    func = _from_expressions(kernel, KernelValues(kernel, te.placeholder, device, subnormal_softmax))
    func = func.with_attrs(_ATTRIBUTES | ({SPLITS_FLOAT32: True} if kernel.splits_float32 else {}))
    return func.with_attr("layout_free_buffers", kernel.weights) if kernel.weights and not kernel.variables else func


def written_function(values: "KernelValues", body: tirx.Stmt, also_stored: Sequence[Any] = ()) -> tirx.PrimFunc:
    """Returns the function of a kernel whose loops are written out. `also_stored` has its further results' buffers."""
    parameters = [*values.variables, *values.parameters.values(), *also_stored, values.output]
    return tirx.PrimFunc(parameters, body).with_attrs(_ATTRIBUTES)


def keyed_functions(kernel: FusedKernel, device: str) -> Iterator[tirx.PrimFunc]:
    """Yields the functions under whose keys the kernel's winner may be stored, first the kernel's own.

    farm 0.1.0 tuned a softmax whose smallest results were zero. That has the same blocks, so its traces serve as well.
    So does the winner of a product in full float32 for one that may be split.
    """
    yield prim_func(kernel, device)
    if kernel.splits_float32:
        yield prim_func(replace(kernel, splits_float32=False), device)
    if any(node.name == "softmax" for node in kernel.nodes):
        yield prim_func(kernel, device, subnormal_softmax=False)


class KernelValues:
    """Holds a kernel's parameters, which `declare` makes, and the lazy values of the nodes computed so far."""

    def __init__(
        self, kernel: FusedKernel, declare: Callable[..., Any], device: str, subnormal_softmax: bool = True
    ) -> None:
        sizes = (x.size for x in (*kernel.nodes, *(view.node for view in kernel.inputs)))
        if any(isinstance(size, int) and size >= 2**31 for size in sizes):
            raise OverflowError("it has a tensor too large for 32-bit indices")
        self.variables = shape_in_tir(kernel.variables)
        self.parameters: dict[View, Any] = {
            view: declare(shape_in_tir(parameter_shape(view)), dtype_name(view.dtype), f"x{n}")
            for n, view in enumerate(kernel.inputs)
        }
        self.output = tirx.decl_buffer(shape_in_tir(kernel.output.shape), dtype_name(kernel.output.dtype), "out")
        self.expressions = NodeExpressions(Operands(kernel.nodes, self.read), device, subnormal_softmax)
        self.known: dict[Node, LazyValue] = {}
        self._kernel, self._device = kernel, device
        # Within a kernel, these nodes are broadcast along rows. They are stored, or every element would recompute them.
        self._shared = {view.node for node in kernel.nodes for view in node.operands() if not view.is_whole}

    def store(self, anchor: Node, result: Expr, index: Index) -> tirx.Stmt:
        """Returns the statement that applies the kernel's other nodes to one result of the anchor, and stores that."""
        self.known[anchor] = lambda _: result
        value = self.compute([node for node in self._kernel.nodes if node is not anchor])(index)
        return tirx.BufferStore(self.output, value, list(index))

    def compute(self, nodes: Sequence[Node]) -> LazyValue:
        """Builds the nodes' lazy values in order, and returns the output's, converted to the dtype of its buffer."""
        for node in nodes:
            self.known[node] = self.expressions.value_of(node)
            if node in self._shared and node.kind != "row":
                self.known[node] = self.expressions.stored(node.name, node.shape, self.known[node])
        value, dtype = self.known[self._kernel.output], dtype_name(self._kernel.output.dtype)
        return lambda index: _storable(value(index), index, self._kernel, self._device).astype(dtype)

    def read(self, view: View) -> LazyValue:
        """Returns an operand's lazy value, which is that of one of the kernel's nodes, or a load from a parameter."""
        if view.node in self.known:
            value = self.known[view.node]
            return value if view.is_whole else lambda index: value([*index[:-1], 0][: len(view.node.shape)])
        return lambda index: self.element(view, index).astype(working_dtype(view.dtype))

    def element(self, view: View, index: Index) -> Expr:
        """Returns the load of one element from a parameter, in the dtype in which it is stored."""
        if view.axes:
            return self.parameters[view][tuple(index[axis] for axis in view.axes)]
        steps = zip(index, view.strides, strict=True)
        return self.parameters[view][sum((at * in_tir(step) for at, step in steps if step), in_tir(view.offset))]


def _storable(value: Expr, index: Index, kernel: FusedKernel, device: str) -> Expr:
    """Returns a kernel's result in a form that TVM stores rightly, which for bfloat16 it may not.

    TVM cannot store a vector whose lanes are all one value. And it rounds a NaN with its low bits set to zero: a CPU
    passes on the NaN that it is given, and a cast cleans it, but a GPU's NaN and a maximum's have every bit set.
    """
    if kernel.output.dtype != torch.bfloat16:
        return value
    wider = any(view.dtype.is_floating_point and view.dtype != torch.bfloat16 for view in kernel.inputs)
    maxima = any(node.name in ("amax", "amin", "max_pool") for node in kernel.nodes)
    computes = any(node.name not in ("copy", "cat", "pad") and node.kind != "lookup" for node in kernel.nodes)
    if kernel.output.name != "cast" and (wider or maxima or (computes and device == "cuda")):
        value = with_plain_nan(value)
    if index and any(map(_repeats_along_rows, kernel.nodes)):
        value = tirx.Select(opaque(sum(index[1:], index[0])) >= 0, value, like(value, 0))
    return value


def _repeats_along_rows(node: Node) -> bool:
    """Says whether the node gives one value for several neighbouring elements, as a broadcast or a border does."""
    innermost = [[s for n, s in zip(x.shape, x.strides, strict=True) if n != 1][-1:] for x in node.operands()]
    if node.kind == "shift":
        return node.name == "pad" or any(stride in ([], [0]) for stride in innermost)
    return node.kind == "pointwise" and bool(innermost) and all(stride == [0] for stride in innermost)


def _from_expressions(kernel: FusedKernel, values: KernelValues) -> tirx.PrimFunc:
    value, shape = values.compute(kernel.nodes), kernel.output.shape
    # The block's name is part of stored keys.
    output = values.expressions.block("out", shape or (1,), value if shape else lambda _: value(()))
    return te.create_prim_func([*values.variables, *values.parameters.values(), _without_final_copy(output)])


def _without_final_copy(output: te.Tensor) -> te.Tensor:
    """Drops an output block that only copies another, so that a reduction with no epilogue writes the output itself."""
    sources, body = output.op.input_tensors, output.op.body[0]
    if len(sources) == 1 and isinstance(sources[0].op, te.ComputeOp) and len(sources[0].shape) == len(output.shape):
        same_place = sources[0](*(axis.var for axis in output.op.axis))
        if tvm_ffi.structural_equal(body, same_place) and str(sources[0].shape) == str(output.shape):
            return sources[0]
    return output


def _winograd_transform(kernel: FusedKernel) -> tirx.PrimFunc:
    """Writes the loops of one of Winograd's transforms, with the kernel's other nodes applied to each result."""
    values = KernelValues(kernel, tirx.decl_buffer, "cpu")
    transform = next(node for node in kernel.nodes if node.name in HAND_SCHEDULED)
    source, *rest = transform.args
    geometry = map_views(rest, lambda view: (values.read(view), view.shape))

    def store(index: Index, result: Expr) -> tirx.Stmt:
        return values.store(transform, result, index)

    if transform.name == "winograd_input":
        body = winograd.input_loops(values.read(source), store, source.shape, *geometry)
    else:
        body = winograd.output_loops(values.read(source), store, *geometry)
    return written_function(values, body)
