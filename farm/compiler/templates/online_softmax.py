"""Holds what the two attention kernels share: their operands, masking, and the steps of an online softmax."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from farm.compiler.graph.elementary import ElementaryFunctions
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.scalars import Expr, dtype_of, opaque, reinterpret
from farm.compiler.graph.variables import shape_in_tir
from farm.compiler.schedules.cpu.machine import CpuSpec
from farm.compiler.templates.register_tile import (
    addressed_temporary,
    in_sized_vectors,
    named,
    temporary,
)
from farm.compiler.templates.values import TemplateValues

BLOCK_KEYS = 128
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves the rounded number in the lowest bits, as a float32's exponent


class Keys(NamedTuple):
    """Says which keys a step takes."""

    batch: Expr
    head: Expr  # of the queries
    start: Expr
    count: Expr


class AttentionWriter:
    """Holds the operands of attention, and writes the online softmax of a few queries."""

    def __init__(self, kernel: FusedKernel, machine: CpuSpec) -> None:
        self._node, self._lanes, self._cores = kernel.output, machine.lanes(4), machine.cores
        query, key, value, mask, self._scale, self._causal = self._node.args
        self._values = TemplateValues(kernel, machine)
        self._query, self._key, self._value = map(self._values.read, (query, key, value))
        self._mask = self._values.read(mask) if mask else None
        self._batch, self._heads, self._queries, self._depth = shape_in_tir(query.shape)
        _, key_heads, self._keys, self._width = shape_in_tir(value.shape)
        self._group = self._heads // key_heads
        self._exp = ElementaryFunctions("cpu").normal_exp

    def _mask_and_find_peak(self, scores: Any, place: Callable, keys: Keys, query: Expr, padded: Expr) -> Expr:
        """Scales and masks one query's scores, which are at `place(vector, lane)`, and returns the largest.

        The scores from the last key up to `padded` become -inf.
        """
        lanes, hidden = self._lanes, T.float32(-math.inf)
        peaks = temporary(lanes)
        with T.vectorized(lanes) as lane:
            T.buffer_store(peaks, hidden, [lane])
        visible = named(tirx.min(keys.count, query + 1 - keys.start) if self._causal else keys.count)
        whole = named(tirx.max(visible, 0) // lanes)
        for is_whole, first, end in ((True, 0, whole), (False, whole, padded // lanes)):
            with T.serial(end - first) as number, T.vectorized(lanes) as lane:
                at, key = place(first + number, lane), (first + number) * lanes + lane
                score = scores[tuple(at)] * T.float32(self._scale)
                if self._mask:
                    key_at = keys.start + (key if is_whole else tirx.min(key, keys.count - 1))
                    score = score + self._mask([keys.batch, keys.head, query, key_at]).astype("float32")
                T.buffer_store(scores, score if is_whole else tirx.Select(key < visible, score, hidden), at)
                T.buffer_store(peaks, tirx.max(scores[tuple(at)], peaks[lane]), [lane])
        return across_lanes(tirx.max, peaks[tirx.Ramp(0, 1, lanes)])

    def _store(self, batch: Expr, head: Expr, query: Expr, totals: Expr, sum_at: Callable[[Expr], Expr]) -> None:
        """Stores one query's result, given the vector of its partial totals. If it may attend to no key, that is 0."""
        total = T.Bind(across_lanes(tirx.Add, totals))
        factor = T.Bind(tirx.Select(tirx.EQ(total, T.float32(0)), T.float32(0), 1.0 / total))

        def store(d: Expr, lanes: int) -> None:
            self._values.write(self._node, sum_at(d) * factor, [batch, query, head, d], lanes)

        in_sized_vectors(self._width, self._lanes, store)


def across_lanes(combine: Callable[[Expr, Expr], Expr], vector: Expr) -> Expr:
    """Returns the sum or the maximum of a vector's lanes. A maximum may miss a NaN, which the total shows."""
    while (lanes := vector.ty.dtype.lanes) > 1:
        held = temporary(lanes, dtype=dtype_of(vector).partition("x")[0])  # TVM would repeat a bound value's expression
        T.buffer_store(held, vector, [tirx.Ramp(0, 1, lanes)])
        low, high = (held[tirx.Ramp(at, 1, lanes // 2) if lanes > 2 else at] for at in (0, lanes // 2))
        vector = combine(low, high)
    return vector


def shift_for(peak: Expr) -> Expr:
    """Returns what is taken from the scores before their exponential, which is 0 while all are masked."""
    return tirx.Select(tirx.EQ(peak, T.float32(-math.inf)), T.float32(0), peak)


def rough_exp(x: Expr) -> Expr:
    """Computes e^x for a bound `x` <= 0, to 13 bits, which is plenty for a weight that is rounded to bfloat16."""
    power = T.Bind(x * math.log2(math.e))
    carried = T.Bind(opaque(power + T.float32(_ROUNDER)))
    rest = T.Bind(power - opaque(carried - T.float32(_ROUNDER)))
    whole = reinterpret("float32", reinterpret("uint32", carried) << 23)
    value = (((rest * 0.05500893 + 0.24221096) * rest + 0.69328293) * rest + 1.0) * whole
    return tirx.Select(x < -86.5, T.float32(0), value)


def zeroed(*shape: int, dtype: str) -> Any:
    """Allocates zeros, for a buffer of which a tile reads more than is filled."""
    buffer = addressed_temporary(*shape, dtype=dtype)
    with T.grid(*shape) as index:
        T.buffer_store(buffer, tirx.const(0, dtype), list(index) if len(shape) > 1 else [index])
    return buffer
