"""Analyses what a TVM function does with its parameters: which it writes, and which values it can safely take."""

import math
from collections import defaultdict
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.tirx import PrimFunc

from farm.compiler.tir.build import Layout
from farm.compiler.tir.workloads import SPLITS_FLOAT32

_NEEDS_POSITIVE = {"log", "log2", "log10", "log1p", "sqrt", "rsqrt", "pow", "asin", "acos", "atanh"}
_SMALL_FUNCTION_POINTS = 4096
_DIVISIONS = (tirx.Div, tirx.FloorDiv, tirx.Mod, tirx.FloorMod)


def find(node: Any, kind: type | tuple[type, ...]) -> list[Any]:
    """Returns the nodes of a kind under `node`, in program order, with operands before what uses them."""
    found: list[Any] = []
    tvm_ffi.structural_walk(node, (kind, found.append))
    return found


class Dataflow:
    """Answers questions about one function's parameters, which it names by their indices.

    `outputs` are the parameters that the function writes, and `in_place` those outputs that it reads first. `inputs`
    are all that need a value before a call, so they include `in_place`.
    """

    def __init__(self, func: PrimFunc) -> None:
        self.layouts = [Layout.of(param) for param in func.params]
        self._index = {param: index for index, param in enumerate(func.params)}
        self.splits_float32 = SPLITS_FLOAT32 in func.attrs
        self._body = func.body
        self._blocks: list[s_tir.SBlock] = find(func.body, s_tir.SBlock)
        self._stores: list[tirx.BufferStore] = find(func.body, tirx.BufferStore)
        self._views = {match.buffer: match.source.source for block in self._blocks for match in block.match_buffers}
        written = [store.buffer for store in self._stores]
        written += [region.source for block in self._blocks for region in block.writes]
        self.outputs = sorted(self._parameters(written))
        self.in_place = sorted(self._read_before_written() & set(self.outputs))
        self.inputs = [n for n in range(len(self.layouts)) if n not in self.outputs or n in self.in_place]

    @property
    def reduction(self) -> int:
        """Returns the number of terms in the longest reduction."""
        return max(map(_terms, self._blocks), default=1)

    @property
    def points(self) -> int:
        """Returns how often the bodies of its blocks run, in total."""
        return sum(math.prod(_constant(axis.dom.extent) for axis in block.iter_vars) for block in self._blocks)

    @property
    def has_few_schedules(self) -> bool:
        """Says whether it is small or has no reduction. Most of its schedules then lower to the same code."""
        return self.points <= _SMALL_FUNCTION_POINTS or self.reduction == 1

    def calls(self, names: set[str]) -> list[ir.Call]:
        """Returns its calls of the intrinsics with these names, such as `tanh`."""
        return [call for call in find(self._body, ir.Call) if getattr(call.op, "name", "").rpartition(".")[2] in names]

    def stored_dtypes(self) -> dict[str, int]:
        """Returns each dtype that the function stores, with the length of the longest sum that is accumulated in it."""
        dtypes = {str(store.buffer.dtype): 1 for store in self._stores}
        for block in self._blocks:
            for region in block.writes:
                dtypes[str(region.source.dtype)] = max(dtypes.get(str(region.source.dtype), 1), _terms(block))
        return dtypes

    def summed_factors(self) -> dict[int, int]:
        """Returns one input of each sum of products, with the number of terms in that sum."""
        factors: dict[int, int] = {}
        for block in self._blocks:
            if _terms(block) > 1 and len(block.reads) > 1:
                read = self._parameters([region.source for region in block.reads]) - set(self.outputs)
                factors |= {max(read): _terms(block)} if read else {}
        return factors

    def index_limits(self) -> dict[int, int]:
        """Returns a limit for each integer input that reaches an index. Values in range(limit) stay in bounds."""
        origins = self._origins(signs_only=False)
        largest = dict(self._bindings())
        limits: dict[int, int] = {}
        for access in find(self._body, (ir.TensorLoad, tirx.BufferStore)):
            buffer = access.source if isinstance(access, ir.TensorLoad) else access.buffer
            for position, extent in zip(access.indices, buffer.shape, strict=False):
                for index in self._reaching(position, origins, signs_only=False):
                    if not self.layouts[index].dtype.is_floating_point:
                        limit = _limit(position, _constant(extent), largest)
                        limits[index] = min(limit, limits.get(index, limit))
        return limits

    def needing_positive(self) -> set[int]:
        """Returns the inputs whose sign reaches a logarithm, a root, a divisor or the like."""
        origins = self._origins(signs_only=True)
        operands = [division.b for division in find(self._body, _DIVISIONS)]
        operands += [call.args[0] for call in self.calls(_NEEDS_POSITIVE)]
        return set().union(*(self._reaching(operand, origins, signs_only=True) for operand in operands))

    def _parameters(self, buffers: list[ir.Var]) -> set[int]:
        """Returns the parameters that these buffers are, or are views of."""
        found = set()
        for buffer in buffers:
            while buffer in self._views:
                buffer = self._views[buffer]
            if buffer in self._index:
                found.add(self._index[buffer])
        return found

    def _read_before_written(self) -> set[int]:
        initialised = [store.buffer for block in self._blocks for store in find(block.init, tirx.BufferStore)]
        written, read = self._parameters(initialised), set()
        for access in find(self._body, (ir.TensorLoad, tirx.BufferStore)):
            if isinstance(access, tirx.BufferStore):
                written |= self._parameters([access.buffer])
            else:
                read |= self._parameters([access.source]) - written
        return read

    def _origins(self, signs_only: bool) -> dict[ir.Var, set[int]]:
        """Returns, for each buffer and variable, the inputs that its value comes from."""
        origins: dict[ir.Var, set[int]] = defaultdict(set)
        origins.update({param: {index} for param, index in self._index.items() if index in self.inputs})
        flows = [(store.buffer, store.value) for store in self._stores] + self._bindings() + list(self._views.items())
        while True:
            before = sum(map(len, origins.values()))
            for variable, value in flows:
                origins[variable] |= self._reaching(value, origins, signs_only)
            if sum(map(len, origins.values())) == before:
                return origins

    def _reaching(self, value: Any, origins: dict[ir.Var, set[int]], signs_only: bool) -> set[int]:
        """Returns the inputs that an expression's value comes from.

        With `signs_only`, it follows only the arithmetic that can pass a sign on.
        """
        if isinstance(value, ir.TensorLoad | ir.Var):
            return set(origins.get(value if isinstance(value, ir.Var) else value.source, ()))
        if isinstance(value, tirx.Cast):
            operands = [value.value]
        elif isinstance(value, tirx.Add | tirx.Sub | tirx.Mul | tirx.Div):
            is_square = isinstance(value, tirx.Mul) and tvm_ffi.structural_equal(value.a, value.b)
            operands = [] if is_square and signs_only else [value.a, value.b]
        else:
            operands = [] if signs_only else find(value, ir.Var)
        return set().union(*(self._reaching(operand, origins, signs_only) for operand in operands))

    def _bindings(self) -> list[tuple[ir.Var, Any]]:
        """Returns each variable, with an expression for its largest value."""
        bindings = [(bind.var, bind.value) for bind in find(self._body, (tirx.Bind, tirx.Let))]
        bindings += [(loop.loop_var, loop.min + loop.extent - 1) for loop in find(self._body, tirx.For)]
        for realize in find(self._body, s_tir.SBlockRealize):
            bindings += zip((axis.var for axis in realize.block.iter_vars), realize.iter_values, strict=True)
        return bindings


def _limit(position: Any, extent: int, largest: dict[ir.Var, Any]) -> int:
    """Returns the bound on loaded values that keeps the index `position` below `extent`.

    It solves for an index that is affine in the loaded value. Any other index is assumed not to exceed that value.
    """
    at_zero, at_one = (_upper_bound(position, loaded, largest) for loaded in (0, 1))
    if at_zero is None or at_one is None or at_one <= at_zero:
        return extent
    return max(1, min(extent, (extent - 1 - at_zero) // (at_one - at_zero) + 1))


def _upper_bound(value: Any, loaded: int, largest: dict[ir.Var, Any]) -> int | None:
    """Evaluates an index with each variable at its largest and each load at `loaded`. Returns None if it cannot."""
    if isinstance(value, tirx.IntImm):
        return int(value)
    if isinstance(value, ir.TensorLoad):
        return loaded
    if isinstance(value, ir.Var | tirx.Cast):
        return _upper_bound(value.value if isinstance(value, tirx.Cast) else largest.get(value), loaded, largest)
    if isinstance(value, tirx.Add | tirx.Sub | tirx.Mul):
        a, b = (_upper_bound(operand, loaded, largest) for operand in (value.a, value.b))
        if a is not None and b is not None:
            return a + b if isinstance(value, tirx.Add) else a - b if isinstance(value, tirx.Sub) else a * b
    return None


def _terms(block: s_tir.SBlock) -> int:
    """Returns the number of terms that the block reduces over, which is 1 if it has no reduction."""
    return math.prod(_constant(axis.dom.extent) for axis in block.iter_vars if axis.iter_type == axis.CommReduce)


def _constant(extent: Any) -> int:
    """Returns the extent as a number, or 1 if it is symbolic."""
    return int(extent) if isinstance(extent, tirx.IntImm) else 1
