"""Writes attention as one kernel, for any numbers of queries and keys.

A task takes a few queries of one head through all the keys, a block at a time. It keeps a running maximum, total and
weighted sum for each query (an online softmax), so no matrix of scores is stored. Each query has a lane of its own, so
the softmax needs no sum across lanes, and keys and values are read in place, whatever their strides.

A single query, as in decoding, would leave all lanes but one idle. Then the lanes run along the head's width instead.
"""

import math
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from farm.compiler.graph.elementary import ElementaryFunctions
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.primfunc import KernelValues, written_function
from farm.compiler.graph.scalars import Expr
from farm.compiler.graph.variables import shape_in_tir
from farm.compiler.schedules.arithmetic import ceil_div, largest_divisor
from farm.compiler.schedules.cpu.machine import CpuSpec
from farm.compiler.templates.register_tile import RegisterTile, temporary
from farm.compiler.tir.packing import Scheduled

_BLOCK_TILES = 16  # a block has this many register tiles of keys


def attention_functions(kernel: FusedKernel, machine: CpuSpec) -> Scheduled:
    """Returns the function of a `generic` kernel whose one node is attention."""
    query, _, value, *_ = kernel.output.args
    lanes = machine.lanes(4)
    one_query = query.shape[2] == 1 and query.shape[3] % lanes == value.shape[3] % lanes == 0
    return (_OneQueryWriter if one_query else _AttentionWriter)(kernel, machine).function(), {}


class _AttentionWriter:
    """Writes the loops that this module describes. A column of its buffers belongs to one query."""

    def __init__(self, kernel: FusedKernel, machine: CpuSpec) -> None:
        self._node, self._lanes, self._cores = kernel.output, machine.lanes(4), machine.cores
        query, key, value, mask, self._scale, self._causal = self._node.args
        self._values = KernelValues(kernel, tirx.decl_buffer, "cpu")
        self._query, self._key, self._value = map(self._values.read, (query, key, value))
        self._mask = self._values.read(mask) if mask else None
        self._batch, self._heads, self._queries, self._depth = shape_in_tir(query.shape)
        _, key_heads, self._keys, self._width = shape_in_tir(value.shape)
        self._group = self._heads // key_heads
        self._tile = self._register_tile(machine)
        self._block = _BLOCK_TILES * self._tile.rows

    def _register_tile(self, machine: CpuSpec) -> RegisterTile:
        return RegisterTile(6 if machine.registers < 32 else 8, 2, self._lanes)

    def function(self) -> tirx.PrimFunc:
        groups = (self._queries + self._tile.width - 1) // self._tile.width
        loop = T.parallel if self._cores > 1 else T.serial
        with IRBuilder() as builder, loop(self._batch * self._heads * groups) as task:
            head = T.Bind(tirx.truncdiv(task, groups))
            first = T.Bind((task - head * groups) * self._tile.width)
            self._task(T.Bind(head // self._heads), T.Bind(head % self._heads), first)
        return written_function(self._values, builder.get())

    def _task(self, batch: Expr, head: Expr, first: Expr) -> None:
        """Computes the outputs of the queries from `first` on. Lanes past the last query repeat that one."""
        tile, padded = self._tile, ceil_div(self._width, self._tile.rows) * self._tile.rows
        queries, scores = temporary(self._depth, tile.width), temporary(self._block, tile.width)
        sums, peak, total = temporary(padded, tile.width), temporary(tile.width), temporary(tile.width)

        def query_at(column: Expr) -> Expr:
            return tirx.min(first + column, self._queries - 1)

        with T.grid(tile.width, self._depth) as (column, d):
            T.buffer_store(queries, self._query([batch, head, query_at(column), d]), [d, column])
        with T.serial(padded) as d, tile.columns() as column:
            T.buffer_store(sums, T.float32(0), [d, column])
        with tile.columns() as column:
            T.buffer_store(peak, T.float32(-math.inf), [column])
            T.buffer_store(total, T.float32(0), [column])
        keys = tirx.min(self._keys, first + tile.width) if self._causal else self._keys
        with T.serial((keys + self._block - 1) // self._block) as block:
            start = block * self._block
            count = T.Bind(tirx.min(self._block, keys - start))
            self._score(scores, queries, (batch, head // self._group, start), count)
            with T.serial(count) as j, tile.columns() as column:
                score = scores[j, column] * T.float32(self._scale)
                if self._mask:
                    score = score + self._mask([batch, head, query_at(column), start + j]).astype("float32")
                if self._causal:
                    score = tirx.Select(start + j <= first + column, score, T.float32(-math.inf))
                T.buffer_store(scores, score, [j, column])
            decay = self._exponentiate(scores, count, peak, total)
            self._accumulate(sums, decay, scores, (batch, head // self._group, start), count)
        with T.serial(tirx.min(tile.width, self._queries - first)) as column:
            # A query that may attend to no key gives zeros.
            factor = T.Bind(tirx.Select(tirx.EQ(total[column], T.float32(0)), T.float32(0), 1.0 / total[column]))
            with T.serial(self._width) as d:
                T.add_to_parent(
                    self._values.store(self._node, sums[d, column] * factor, [batch, first + column, head, d])
                )

    def _score(self, scores: Any, queries: Any, place: tuple[Expr, Expr, Expr], count: Expr) -> None:
        """Multiplies `count` keys by the queries. `place` is the batch entry, the head and the first of those keys."""
        tile, (batch, head, start) = self._tile, place
        with T.serial((count + tile.rows - 1) // tile.rows) as number:
            keys = [T.Bind(start + tirx.min(number * tile.rows + row, count - 1)) for row in range(tile.rows)]
            products = tile.multiply(
                lambda row, d: self._key([batch, head, keys[row], d]), lambda d, column: queries[d, column], self._depth
            )
            with tile.columns() as column:
                for row, values in enumerate(products):
                    T.buffer_store(scores, values[column], [number * tile.rows + row, column])

    def _exponentiate(self, scores: Any, count: Expr, peak: Any, total: Any) -> Any:
        """Turns a block's scores into weights, and returns the factor by which the earlier blocks' weights shrink."""
        tile, exp = self._tile, ElementaryFunctions("cpu").normal_exp
        shift, decay, added = (temporary(tile.width) for _ in range(3))
        with tile.columns() as column:
            T.buffer_store(decay, peak[column], [column])
        with T.serial(count) as j, tile.columns() as column:
            T.buffer_store(peak, tirx.max(scores[j, column], peak[column]), [column])
        with tile.columns() as column:
            all_masked = tirx.EQ(peak[column], T.float32(-math.inf))
            T.buffer_store(shift, tirx.Select(all_masked, T.float32(0), peak[column]), [column])
            T.buffer_store(decay, exp(T.Bind(decay[column] - shift[column])), [column])
            T.buffer_store(added, T.float32(0), [column])
        with T.serial(count) as j, tile.columns() as column:
            T.buffer_store(scores, exp(T.Bind(scores[j, column] - shift[column])), [j, column])
            T.buffer_store(added, added[column] + scores[j, column], [column])
        with tile.columns() as column:
            T.buffer_store(total, total[column] * decay[column] + added[column], [column])
        return decay

    def _accumulate(self, sums: Any, decay: Any, weights: Any, place: tuple[Expr, Expr, Expr], count: Expr) -> None:
        """Adds the weighted values of `count` keys to the sums. `place` is as for `_score`."""
        tile, (batch, head, start) = self._tile, place
        with T.serial(ceil_div(self._width, tile.rows)) as number:
            at = [T.Bind(tirx.min(number * tile.rows + row, self._width - 1)) for row in range(tile.rows)]
            products = tile.multiply(
                lambda row, j: self._value([batch, head, start + j, at[row]]),
                lambda j, column: weights[j, column],
                count,
            )
            with tile.columns() as column:
                for row, values in enumerate(products):
                    d = number * tile.rows + row
                    T.buffer_store(sums, sums[d, column] * decay[column] + values[column], [d, column])


class _OneQueryWriter(_AttentionWriter):
    """Writes attention for one query, whose two products are vectorised along the head's width."""

    def _register_tile(self, machine: CpuSpec) -> RegisterTile:
        return RegisterTile(4, 1, 1)

    def _score(self, scores: Any, queries: Any, place: tuple[Expr, Expr, Expr], count: Expr) -> None:
        (batch, head, start), lanes = place, self._lanes
        with T.serial(count) as j:
            partial = temporary(lanes)
            with T.vectorized(lanes) as lane:
                T.buffer_store(partial, T.float32(0), [lane])
            with T.serial(self._depth // lanes) as vector, T.vectorized(lanes) as lane:
                d = vector * lanes + lane
                T.buffer_store(partial, partial[lane] + self._key([batch, head, start + j, d]) * queries[d, 0], [lane])
            terms = [partial[lane] for lane in range(lanes)]
            while len(terms) > 1:
                terms = [a + b for a, b in zip(terms[: len(terms) // 2], terms[len(terms) // 2 :], strict=True)]
            T.buffer_store(scores, terms[0], [j, 0])

    def _accumulate(self, sums: Any, decay: Any, weights: Any, place: tuple[Expr, Expr, Expr], count: Expr) -> None:
        batch, head, start = place
        strip = RegisterTile(1, largest_divisor(self._width // self._lanes, 8), self._lanes)
        with T.serial(self._width // strip.width) as number:
            (values,) = strip.multiply(
                lambda _, j: weights[j, 0],
                lambda j, column: self._value([batch, head, start + j, number * strip.width + column]),
                count,
            )
            with strip.columns() as column:
                d = number * strip.width + column
                T.buffer_store(sums, sums[d, 0] * decay[0] + values[column], [d, 0])
