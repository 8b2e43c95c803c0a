"""Writes attention for a single query, as in decoding. It reads the keys and the values in place."""

import math
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from farm.compiler.graph.primfunc import written_function
from farm.compiler.graph.scalars import Expr
from farm.compiler.schedules.arithmetic import largest_divisor
from farm.compiler.templates.online_softmax import BLOCK_KEYS, AttentionWriter, Keys, across_lanes, shift_for, zeroed
from farm.compiler.templates.register_tile import (
    RegisterTile,
    in_vectors,
    named,
    temporary,
)


class OneQueryWriter(AttentionWriter):
    """Writes attention for one query, whose two products are vectorised along the head's width."""

    def function(self) -> tirx.PrimFunc:
        lanes, loop = self._lanes, T.parallel if self._cores > 1 else T.serial
        with IRBuilder() as builder, loop(self._batch * self._heads) as task:
            batch, head = named(task // self._heads), named(task % self._heads)
            query, scores, peak = temporary(self._depth), zeroed(BLOCK_KEYS, dtype="float32"), temporary(1)
            sums, totals = zeroed(self._width, dtype="float32"), zeroed(lanes, dtype="float32")
            in_vectors(self._depth, lanes, lambda d: T.buffer_store(query, self._query([batch, head, 0, d]), [d]))
            T.buffer_store(peak, T.float32(-math.inf), [0])
            all_keys = tirx.min(self._keys, 1) if self._causal else self._keys
            with T.serial((all_keys + BLOCK_KEYS - 1) // BLOCK_KEYS) as block:
                start = block * BLOCK_KEYS
                keys = Keys(batch, head, start, named(tirx.min(BLOCK_KEYS, all_keys - start)))
                self._score(scores, query, keys)
                self._accumulate(sums, self._exponentiate(scores, keys, peak, totals), scores, keys)
            self._store(batch, head, 0, totals[tirx.Ramp(0, 1, lanes)], sums.__getitem__)
        return written_function(self._values, builder.get())

    def _score(self, scores: Any, query: Any, keys: Keys) -> None:
        lanes = self._lanes
        with T.serial(keys.count) as j:
            products = temporary(lanes)
            with T.vectorized(lanes) as lane:
                T.buffer_store(products, T.float32(0), [lane])
            with T.serial(self._depth // lanes) as vector, T.vectorized(lanes) as lane:
                d = vector * lanes + lane
                key = self._key([keys.batch, keys.head // self._group, keys.start + j, d])
                T.buffer_store(products, products[lane] + key * query[d], [lane])
            T.buffer_store(scores, across_lanes(tirx.Add, products[tirx.Ramp(0, 1, lanes)]), [j])

    def _exponentiate(self, scores: Any, keys: Keys, peak: Any, totals: Any) -> Expr:
        """Turns a block's scores into weights, and returns the factor by which the earlier blocks' weights shrink."""
        lanes = self._lanes
        vectors = named((keys.count + lanes - 1) // lanes)
        largest = self._mask_and_find_peak(
            scores, lambda vector, lane: [vector * lanes + lane], keys, 0, vectors * lanes
        )
        shift_and_decay = temporary(2)
        T.buffer_store(shift_and_decay, shift_for(T.Bind(tirx.max(largest, peak[0]))), [0])
        T.buffer_store(shift_and_decay, self._exp(T.Bind(peak[0] - shift_and_decay[0])), [1])
        T.buffer_store(peak, tirx.max(largest, peak[0]), [0])
        with T.vectorized(lanes) as lane:
            T.buffer_store(totals, totals[lane] * shift_and_decay[1], [lane])
        with T.serial(vectors) as vector, T.vectorized(lanes) as lane:
            at = vector * lanes + lane
            T.buffer_store(scores, self._exp(T.Bind(scores[at] - shift_and_decay[0])), [at])
            T.buffer_store(totals, totals[lane] + scores[at], [lane])
        return shift_and_decay[1]

    def _accumulate(self, sums: Any, decay: Expr, weights: Any, keys: Keys) -> None:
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
