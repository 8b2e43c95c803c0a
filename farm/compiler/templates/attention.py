"""Writes attention as one kernel, for any numbers of queries and keys.

A task takes a chunk of one head's queries through all the keys, a block at a time. It keeps a running maximum, total
and weighted sum for each query (an online softmax), so no matrix of scores is stored. The loops are:

    for task:                       a head and a chunk of its queries, shared out over the threads
      pack the queries
      for block:                    of the keys
        pack its keys and values    into the panels of the micro-kernel
        for tile:                   of the queries
          scores = queries * keys
          weights = exp(scores - maximum)
          sums = sums * decay + weights * values
      store sums / total

A single query, as in decoding, would use each packed value once. It reads the keys and the values in place instead.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from farm.compiler.graph.elementary import ElementaryFunctions
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.primfunc import KernelValues, written_function
from farm.compiler.graph.scalars import Expr, rounded
from farm.compiler.graph.variables import shape_in_tir
from farm.compiler.schedules.arithmetic import ceil_div, largest_divisor
from farm.compiler.schedules.cpu.machine import CpuSpec
from farm.compiler.templates.micro_kernels import micro_kernels
from farm.compiler.templates.micro_kernels.base import Block, MicroKernel
from farm.compiler.templates.register_tile import (
    RegisterTile,
    addressed_temporary,
    in_vectors,
    named,
    share_of,
    temporary,
    when,
)
from farm.compiler.tir.packing import Scheduled

_BLOCK_KEYS = 128
_CHUNK_QUERIES = 192


class _Keys(NamedTuple):
    """Says which keys a step takes."""

    batch: Expr
    head: Expr  # of the queries
    start: Expr
    count: Expr


def attention_functions(kernel: FusedKernel, machine: CpuSpec) -> Scheduled:
    """Returns the function of a kernel whose one node is attention. A kernel with variables must be `generic`."""
    query, _, value, *_ = kernel.output.args
    lanes = machine.lanes(4)
    if query.shape[2] == 1 and query.shape[3] % lanes == value.shape[3] % lanes == 0:
        return _OneQueryWriter(kernel, machine).function(), {}
    return _PackingWriter(kernel, machine).function(), {}


class _Attention:
    """Holds the operands of attention, and writes the online softmax of a few queries."""

    def __init__(self, kernel: FusedKernel, machine: CpuSpec) -> None:
        self._node, self._lanes, self._cores = kernel.output, machine.lanes(4), machine.cores
        query, key, value, mask, self._scale, self._causal = self._node.args
        self._values = KernelValues(kernel, tirx.decl_buffer, "cpu")
        self._query, self._key, self._value = map(self._values.read, (query, key, value))
        self._mask = self._values.read(mask) if mask else None
        self._batch, self._heads, self._queries, self._depth = shape_in_tir(query.shape)
        _, key_heads, self._keys, self._width = shape_in_tir(value.shape)
        self._group = self._heads // key_heads
        self._exp = ElementaryFunctions("cpu").normal_exp

    def _mask_and_find_peak(self, scores: Any, place: Callable, keys: _Keys, query: Expr, padded: Expr) -> Expr:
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
        return _across_lanes(tirx.max, peaks[tirx.Ramp(0, 1, lanes)])

    def _store(self, batch: Expr, head: Expr, query: Expr, totals: Expr, sum_at: Callable[[Expr], Expr]) -> None:
        """Stores one query's result, given the vector of its partial totals. If it may attend to no key, that is 0."""
        total = T.Bind(_across_lanes(tirx.Add, totals))
        factor = T.Bind(tirx.Select(tirx.EQ(total, T.float32(0)), T.float32(0), 1.0 / total))

        def store(d: Expr) -> None:
            T.add_to_parent(self._values.store(self._node, sum_at(d) * factor, [batch, query, head, d]))

        in_vectors(self._width, self._lanes, store)


def _across_lanes(combine: Callable[[Expr, Expr], Expr], vector: Expr) -> Expr:
    """Returns the sum or the maximum of a vector's lanes. A maximum may miss a NaN, which the total shows."""
    while (lanes := vector.ty.dtype.lanes) > 1:
        held = temporary(lanes)  # TVM would repeat a bound value's expression
        T.buffer_store(held, vector, [tirx.Ramp(0, 1, lanes)])
        low, high = (held[tirx.Ramp(at, 1, lanes // 2) if lanes > 2 else at] for at in (0, lanes // 2))
        vector = combine(low, high)
    return vector


def _shift_for(peak: Expr) -> Expr:
    """Returns what is taken from the scores before their exponential, which is 0 while all are masked."""
    return tirx.Select(tirx.EQ(peak, T.float32(-math.inf)), T.float32(0), peak)


class _PackingWriter(_Attention):
    """Writes the loops that this module describes. Scores and sums are stored by panel, as [panel x row, column]."""

    def __init__(self, kernel: FusedKernel, machine: CpuSpec) -> None:
        super().__init__(kernel, machine)
        dtype = self._node.dtype
        self._micro: MicroKernel = micro_kernels(dtype, dtype, machine, False)[0]
        rows = 2 * self._micro.row_step if self._micro.row_step > 1 else 6 if machine.registers < 32 else 8
        self._tile = self._micro.tile(rows, 2)
        self._padded_depth = ceil_div(self._depth, self._micro.depth_step) * self._micro.depth_step
        self._value_panels = ceil_div(self._width, self._tile.width)

    def function(self) -> tirx.PrimFunc:
        micro, height, width, heads = self._micro, self._tile.rows, self._tile.width, self._batch * self._heads
        tiles = (self._queries + height - 1) // height
        # More chunks pack the keys more often, so the queries are split only as far as the threads need it.
        fewest = tirx.Select(tirx.EQ(heads % self._cores, 0), 1, (4 * self._cores + heads - 1) // heads)
        most_tiles = _CHUNK_QUERIES // height
        loop = T.parallel if self._cores > 1 else T.serial
        with IRBuilder() as builder, loop(self._cores) as thread, micro.on_thread():
            chunks = named(tirx.min(tirx.max((tiles + most_tiles - 1) // most_tiles, fewest), tiles))
            self._packed_queries = _zeroed(_CHUNK_QUERIES, self._padded_depth, dtype=micro.left_dtype)
            self._weights = _zeroed(height, _BLOCK_KEYS, dtype=micro.left_dtype)
            self._packed_keys = addressed_temporary(
                _BLOCK_KEYS * self._padded_depth // micro.group, dtype=micro.word_dtype
            )
            self._packed_values = addressed_temporary(
                self._value_panels * width * _BLOCK_KEYS // micro.group, dtype=micro.word_dtype
            )
            self._scores = addressed_temporary(_BLOCK_KEYS // width * height, width, dtype="float32")
            self._sums = addressed_temporary(self._value_panels * _CHUNK_QUERIES, width, dtype="float32")
            self._peaks = temporary(_CHUNK_QUERIES + self._lanes)
            self._totals = temporary(_CHUNK_QUERIES, self._lanes)
            begin, end = share_of(thread, self._cores, heads * chunks)
            with T.serial(end - begin) as number:
                head = named(tirx.truncdiv(begin + number, chunks))
                first, last = (x * height for x in share_of(begin + number - head * chunks, chunks, tiles))
                count = named(tirx.min(last, self._queries) - first)
                self._task(named(head // self._heads), named(head % self._heads), first, count)
        return written_function(self._values, builder.get())

    def _task(self, batch: Expr, head: Expr, first: Expr, count: Expr) -> None:
        """Computes the outputs of `count` queries, from `first` on."""
        height, width, lanes = self._tile.rows, self._tile.width, self._lanes
        tiles = named((count + height - 1) // height)
        with T.serial(count) as row:

            def pack_query(d: Expr) -> None:
                (bits,) = self._micro.left_parts(self._query([batch, head, first + row, d]))
                T.buffer_store(self._packed_queries, bits, [row, d])

            in_vectors(self._depth, lanes, pack_query)
        with T.serial(tiles * height) as row:
            T.buffer_store(self._peaks, T.float32(-math.inf), [row])
            with T.vectorized(lanes) as lane:
                T.buffer_store(self._totals, T.float32(0), [row, lane])
            with T.serial(self._value_panels) as panel, self._tile.columns() as column:
                T.buffer_store(self._sums, T.float32(0), [panel * _CHUNK_QUERIES + row, column])
        all_keys = named(tirx.min(self._keys, first + count) if self._causal else self._keys)
        with T.serial((all_keys + _BLOCK_KEYS - 1) // _BLOCK_KEYS) as block:
            keys = _Keys(batch, head, block * _BLOCK_KEYS, named(tirx.min(_BLOCK_KEYS, all_keys - block * _BLOCK_KEYS)))
            self._pack_block(keys)
            with T.serial(tiles) as number:
                row, rows = number * height, named(tirx.min(height, count - number * height))
                seen = named(tirx.min(keys.count, first + row + rows - keys.start)) if self._causal else keys.count
                with when(seen > 0):
                    self._add_block(keys._replace(count=seen), first, row, rows)
        with T.serial(count) as row:
            totals = self._totals[row, tirx.Ramp(0, 1, lanes)]

            def sum_at(d: Expr) -> Expr:
                return self._sums[d // width * _CHUNK_QUERIES + row, d % width]

            self._store(batch, head, first + row, totals, sum_at)

    def _pack_block(self, keys: _Keys) -> None:
        """Packs a block's keys and values. Up to a whole panel, the last key is repeated, and its values are zero."""
        micro, width, head = self._micro, self._tile.width, keys.head // self._group
        padded, words = named((keys.count + width - 1) // width * width), self._padded_depth // micro.group
        zero = T.float32(0)
        with T.serial(padded) as j:
            key, place = named(keys.start + tirx.min(j, keys.count - 1)), named(j // width * words * width + j % width)

            def key_at(d: Expr) -> Expr:
                value = self._key([keys.batch, head, key, tirx.min(d, self._depth - 1)])
                return value if self._padded_depth == self._depth else tirx.Select(d < self._depth, value, zero)

            with T.serial(words) as step:
                word = micro.word([key_at(step * micro.group + n) for n in range(micro.group)], 0)
                T.buffer_store(self._packed_keys, word, [place + step * width])
        with T.serial(padded // micro.group) as step:
            rows = [step * micro.group + n for n in range(micro.group)]
            at = [named(keys.start + tirx.min(row, keys.count - 1)) for row in rows]

            def pack_value(is_inside: bool, start: int, offset: Expr) -> None:
                d = start + offset
                values = (self._value([keys.batch, head, key, d]) if is_inside else zero for key in at)
                word = micro.word(
                    [tirx.Select(row < keys.count, x, zero) for row, x in zip(rows, values, strict=True)], 0
                )
                place = (d // width * (_BLOCK_KEYS // micro.group) + step) * width + d % width
                T.buffer_store(self._packed_values, word, [place])

            in_vectors(self._width, self._lanes, partial(pack_value, True, 0))
            in_vectors(-self._width % width, 1, partial(pack_value, False, self._width))

    def _add_block(self, keys: _Keys, first: Expr, row: Expr, rows: Expr) -> None:
        """Takes one tile of queries through a block of keys. The tile starts at `row` of the chunk."""
        micro, tile, lanes = self._micro, self._tile, self._lanes
        panels = named((keys.count + tile.width - 1) // tile.width)
        micro.start_sums(tile, self._scores, panels * tile.rows, lambda _: None)
        with T.serial(panels) as panel:
            place = panel * (self._padded_depth // micro.group * tile.width)
            operands = (self._packed_queries, row), (self._packed_keys, place), (self._scores, panel * tile.rows)
            self._multiply(*operands, depth=self._padded_depth, multiple=self._padded_depth, is_first=True)

        def place_of(within: Expr, vector: Expr, lane: Expr) -> list[Expr]:
            vectors = tile.width // lanes
            return [vector // vectors * tile.rows + within, vector % vectors * lanes + lane]

        padded_rows = ceil_div(tile.rows, lanes) * lanes
        shifts, decays = _zeroed(padded_rows, dtype="float32"), _zeroed(padded_rows, dtype="float32")
        with T.serial(rows) as within:
            query, place = first + row + within, partial(place_of, within)
            peak = self._mask_and_find_peak(self._scores, place, keys, query, panels * tile.width)
            T.buffer_store(decays, self._peaks[row + within], [within])
            T.buffer_store(self._peaks, tirx.max(peak, decays[within]), [row + within])
            T.buffer_store(shifts, _shift_for(self._peaks[row + within]), [within])
        with T.serial(padded_rows // lanes) as vector, T.vectorized(lanes) as lane:
            at = vector * lanes + lane
            T.buffer_store(decays, self._exp(T.Bind(decays[at] - shifts[at])), [at])
        with T.serial(rows) as within:
            self._exponentiate(partial(place_of, within), within, row + within, panels, shifts[within], decays[within])
        with T.serial(self._value_panels) as panel:
            place = panel * (_BLOCK_KEYS // micro.group * tile.width)
            operands = (self._weights, 0), (self._packed_values, place), (self._sums, panel * _CHUNK_QUERIES + row)
            self._multiply(*operands, depth=panels * tile.width, multiple=tile.width, is_first=False)

    def _exponentiate(self, place: Callable, within: Expr, row: Expr, panels: Expr, shift: Expr, decay: Expr) -> None:
        """Turns one query's scores into weights, and shrinks its earlier total and sums by `decay`."""
        lanes, shift, decay = self._lanes, T.Bind(shift), T.Bind(decay)
        total = temporary(lanes)
        with T.vectorized(lanes) as lane:
            T.buffer_store(total, self._totals[row, lane] * decay, [lane])
        with T.serial(panels * (self._tile.width // lanes)) as vector, T.vectorized(lanes) as lane:
            weight = T.Bind(self._exp(T.Bind(self._scores[tuple(place(vector, lane))] - shift)))
            T.buffer_store(total, total[lane] + weight, [lane])
            # As in PyTorch, the weights of a product in bfloat16 are rounded to that.
            narrowed = rounded(weight, self._node.dtype) if self._micro.left_bytes < 4 else weight
            T.buffer_store(self._weights, self._micro.left_parts(narrowed)[0], [within, vector * lanes + lane])
        with T.vectorized(lanes) as lane:
            T.buffer_store(self._totals, total[lane], [row, lane])
        with T.serial(self._value_panels) as panel, self._tile.columns() as column:
            at = [panel * _CHUNK_QUERIES + row, column]
            T.buffer_store(self._sums, self._sums[tuple(at)] * decay, at)

    def _multiply(self, left: Any, right: Any, sums: Any, *, depth: Expr, multiple: int, is_first: bool) -> None:
        """Adds one tile's products. Each operand is a buffer and a start in it, and `multiple` divides the depth."""
        micro, (rows, first), (words, place) = self._micro, left, right
        unroll = math.gcd(multiple // micro.depth_step, micro.most_unroll)
        block = Block(
            left=lambda row, k, part=0: rows[first + row, k],
            left_row_bytes=int(rows.shape[1]) * micro.left_bytes,
            right=lambda position: words[place + position],
            steps=depth // (unroll * micro.depth_step),
            unroll=unroll,
            streams=False,
            before_step=lambda _: None,
            is_first=tirx.const(is_first, "bool"),
            sums=sums[0],
            first_row=sums[1],
        )
        micro.add_tile(self._tile, block)


def _zeroed(*shape: int, dtype: str) -> Any:
    """Allocates zeros, for a buffer of which a tile reads more than is filled."""
    buffer = addressed_temporary(*shape, dtype=dtype)
    with T.grid(*shape) as index:
        T.buffer_store(buffer, tirx.const(0, dtype), list(index) if len(shape) > 1 else [index])
    return buffer


class _OneQueryWriter(_Attention):
    """Writes attention for one query, whose two products are vectorised along the head's width."""

    def function(self) -> tirx.PrimFunc:
        lanes, loop = self._lanes, T.parallel if self._cores > 1 else T.serial
        with IRBuilder() as builder, loop(self._batch * self._heads) as task:
            batch, head = named(task // self._heads), named(task % self._heads)
            query, scores, peak = temporary(self._depth), _zeroed(_BLOCK_KEYS, dtype="float32"), temporary(1)
            sums, totals = _zeroed(self._width, dtype="float32"), _zeroed(lanes, dtype="float32")
            in_vectors(self._depth, lanes, lambda d: T.buffer_store(query, self._query([batch, head, 0, d]), [d]))
            T.buffer_store(peak, T.float32(-math.inf), [0])
            all_keys = tirx.min(self._keys, 1) if self._causal else self._keys
            with T.serial((all_keys + _BLOCK_KEYS - 1) // _BLOCK_KEYS) as block:
                start = block * _BLOCK_KEYS
                keys = _Keys(batch, head, start, named(tirx.min(_BLOCK_KEYS, all_keys - start)))
                self._score(scores, query, keys)
                self._accumulate(sums, self._exponentiate(scores, keys, peak, totals), scores, keys)
            self._store(batch, head, 0, totals[tirx.Ramp(0, 1, lanes)], sums.__getitem__)
        return written_function(self._values, builder.get())

    def _score(self, scores: Any, query: Any, keys: _Keys) -> None:
        lanes = self._lanes
        with T.serial(keys.count) as j:
            products = temporary(lanes)
            with T.vectorized(lanes) as lane:
                T.buffer_store(products, T.float32(0), [lane])
            with T.serial(self._depth // lanes) as vector, T.vectorized(lanes) as lane:
                d = vector * lanes + lane
                key = self._key([keys.batch, keys.head // self._group, keys.start + j, d])
                T.buffer_store(products, products[lane] + key * query[d], [lane])
            T.buffer_store(scores, _across_lanes(tirx.Add, products[tirx.Ramp(0, 1, lanes)]), [j])

    def _exponentiate(self, scores: Any, keys: _Keys, peak: Any, totals: Any) -> Expr:
        """Turns a block's scores into weights, and returns the factor by which the earlier blocks' weights shrink."""
        lanes = self._lanes
        vectors = named((keys.count + lanes - 1) // lanes)
        largest = self._mask_and_find_peak(
            scores, lambda vector, lane: [vector * lanes + lane], keys, 0, vectors * lanes
        )
        shift_and_decay = temporary(2)
        T.buffer_store(shift_and_decay, _shift_for(T.Bind(tirx.max(largest, peak[0]))), [0])
        T.buffer_store(shift_and_decay, self._exp(T.Bind(peak[0] - shift_and_decay[0])), [1])
        T.buffer_store(peak, tirx.max(largest, peak[0]), [0])
        with T.vectorized(lanes) as lane:
            T.buffer_store(totals, totals[lane] * shift_and_decay[1], [lane])
        with T.serial(vectors) as vector, T.vectorized(lanes) as lane:
            at = vector * lanes + lane
            T.buffer_store(scores, self._exp(T.Bind(scores[at] - shift_and_decay[0])), [at])
            T.buffer_store(totals, totals[lane] + scores[at], [lane])
        return shift_and_decay[1]

    def _accumulate(self, sums: Any, decay: Expr, weights: Any, keys: _Keys) -> None:
        strip = RegisterTile(1, largest_divisor(self._width // self._lanes, 8), self._lanes)
        head = keys.head // self._group
        with T.serial(self._width // strip.width) as number:
            (values,) = strip.multiply(
                lambda _, j: weights[j],
                lambda j, column: self._value([keys.batch, head, keys.start + j, number * strip.width + column]),
                keys.count,
            )
            with strip.columns() as column:
                d = number * strip.width + column
                T.buffer_store(sums, sums[d] * decay + values[column], [d])
