"""Gives a CPU template the loads of a kernel's operands, and the store of its results through the epilogue."""

from typing import Any

import torch
from tvm import tirx
from tvm.script.ir_builder import tirx as T

from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.nodes import Node, View
from farm.compiler.graph.operands import Index, LazyValue
from farm.compiler.graph.primfunc import KernelValues
from farm.compiler.graph.scalars import Expr, is_float, reinterpret, rounded
from farm.compiler.schedules.cpu.machine import CpuSpec

_ROUNDING = "llvm.x86.avx512bf16.cvtneps2bf16.512"
_ROUNDING_LANES = 16


def declared(shape: Any, dtype: str, name: str) -> Any:
    """Declares a parameter, with a bfloat16 as its bits."""
    return tirx.decl_buffer(shape, "uint16" if dtype == "bfloat16" else dtype, name)


def widened(element: Expr, dtype: torch.dtype) -> Expr:
    """Returns an element of a parameter as a number, since a bfloat16 is declared as its bits."""
    return reinterpret("float32", element.astype("uint32") << 16) if dtype == torch.bfloat16 else element


class TemplateValues(KernelValues):
    """Declares bfloat16 parameters as their bits, since TVM converts them slowly, and wrongly within a bound value."""

    def __init__(self, kernel: FusedKernel, machine: CpuSpec) -> None:
        super().__init__(kernel, declared, "cpu")
        self.output = declared(self.output.shape, str(self.output.dtype), "out")
        self._computed = [node for node in kernel.nodes if node.name != "by_heads"]  # which only moves the results
        self.lanes = machine.lanes(4)
        # The instruction takes a subnormal number for zero, as AMX does.
        self._has_rounding = {"amx", "bf16"} <= machine.features

    def read(self, view: View) -> LazyValue:
        if view.node in self.known or view.dtype != torch.bfloat16:
            return super().read(view)
        return lambda index: widened(self.element(view, index), view.dtype)

    def write(self, anchor: Node, result: Expr, index: Index, lanes: int) -> None:
        """Applies the kernel's other nodes to a result of the anchor, and stores that. Call it within an IRBuilder.

        `lanes` is the extent of the vectorised loop around it. Each value that follows from the anchor's is bound to
        a variable, or TVM would go through it again for each use.
        """
        output, followers = self._computed[-1], {anchor}
        self.known[anchor] = _bound(result)
        for node in self._computed:
            if node is not anchor:
                self.known[node] = self._value_of(node)
            if any(view.node in followers for view in node.operands()):
                followers.add(node)
                self.known[node] = _bound(self.known[node](index))
        value = self.known[output](index)
        stored = self.bfloat16_bits(value, lanes) if output.dtype == torch.bfloat16 else value
        T.buffer_store(self.output, stored.astype(str(self.output.dtype)), self._place_of(index))

    def streamed_at(self, index: Index) -> list[Expr]:
        """Returns the result's element at an index, and that of each operand as large as it, such as a residual."""
        shape = self._computed[-1].shape
        operands = {view for node in self._computed if node.kind == "pointwise" for view in node.operands()}
        residuals = (x for x in self.parameters if x in operands and x.shape == shape and x.is_whole)
        return [self.output[tuple(self._place_of(index))], *(self.element(view, index) for view in residuals)]

    def _place_of(self, index: Index) -> list[Expr]:
        if self._kernel.output.name != "by_heads":
            return list(index)
        (row, column), width = index, self._kernel.output.shape[2]
        return [column // width, row, column % width]

    def _value_of(self, node: Node) -> LazyValue:
        """Leaves out a last cast from float32 to bfloat16, which storing does."""
        if node is self._computed[-1] and node.name == "cast":
            source = node.args[0]
            if (source.dtype, node.dtype) == (torch.float32, torch.bfloat16):
                return self.read(source)
        return self.expressions.value_of(node)

    def bfloat16_bits(self, value: Expr, lanes: int) -> Expr:
        """Rounds a bound float32 to bfloat16, within a vectorised loop of that extent."""
        if self._has_rounding and lanes == _ROUNDING_LANES:
            return tirx.call_llvm_pure_intrin("uint16", _ROUNDING, value)
        return (reinterpret("uint32", rounded(value, torch.bfloat16)) >> 16).astype("uint16")


def _bound(value: Expr) -> LazyValue:
    held = T.Bind(value) if is_float(value) else value
    return lambda _: held
