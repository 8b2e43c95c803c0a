"""Derives features from the names and values of a landscape, with no knowledge of its kernel."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations
from math import prod
from typing import Any

import numpy as np

from farm.canonical import Json, canonical
from farm.learning.slowdowns import Landscape
from farm.runtime.heuristics.features import Feature, cdiv, evaluate, is_number

Columns = dict[str, np.ndarray]
Tiling = dict[str, str]  # the knob that cuts each size into tiles

_MOST_SIZES, _MOST_TILINGS, _MOST_TILE_SHAPES = 6, 48, 8
_SMALLEST_TILE = 16  # a knob that never reaches it counts warps or stages
_DIVISORS = (8, 16, 64, 128)
_MULTIPROCESSORS = (132, 40, 58, 72, 80, 108, 114, 128, 142, 148, 170, 188)  # of the GPUs in use


class Features:
    def __init__(self, landscape: Landscape) -> None:
        self._shapes, knobs = columns(landscape.contexts), columns([_flat(each) for each in landscape.configs])
        self._plain = _plain_features(self._shapes)
        self._knob_rows = _matrix(_plain_features(knobs), knobs, len(landscape.configs))
        self.sizes = _sizes(self._shapes)
        self._tiles = _tile_knobs(knobs)
        self._cuts = list(_cuts(self.sizes, self._tiles))
        pairs = (pair for pair in combinations(self._cuts, 2) if all(a != b for a, b in zip(*pair, strict=True)))
        self._tilings = [*(dict([cut]) for cut in self._cuts), *map(dict, pairs)][:_MOST_TILINGS]
        self._landscape = landscape
        self._units = max(_MULTIPROCESSORS, key=self._evidence_for)

    def _of_shapes(self, contexts: Sequence[Json]) -> np.ndarray:
        return _matrix(self._plain + self._products(), columns(contexts, self._shapes), len(contexts))

    def of_pairs(self, contexts: Sequence[Json]) -> np.ndarray:
        """[shape, config, feature]: those of each, and how the config's tiles fit the shape and fill the device."""
        shapes = {name: column[:, None] for name, column in columns(contexts, self._shapes).items()}
        parts = [*_logarithm(self._of_shapes(contexts)).T[:, :, None], *_logarithm(self._knob_rows).T[:, None, :]]
        padded = (cdiv(shapes[size], self._tiles[knob]) * self._tiles[knob] / shapes[size] for size, knob in self._cuts)
        parts.append(np.log(prod(padded)))
        for tiling in self._tilings:
            tiles = {size: self._tiles[knob] for size, knob in tiling.items()}
            parts.append(np.log(evaluate(["waves", tiles, self._units], shapes)))
            if len(tiling) > 1 or len(self._tilings) == len(self._cuts):
                parts += [np.log(evaluate(["fill", tiles, self._units], shapes)), np.log(prod(tiles.values()))]
        full = (len(contexts), len(self._landscape.configs))
        return np.stack([np.broadcast_to(part, full) for part in parts], axis=-1, dtype=np.float32)

    def questions(self, contexts: Sequence[Json], winners: Sequence[int]) -> tuple[list[Feature], np.ndarray]:
        """What the tree may ask, simplest first, and the answers at `contexts`. Waves are those of frequent winners."""
        found = self._plain + self._products()
        found += [["ratio", *pair] for pair in combinations(self.sizes, 2)]
        found += [["intensity", *self.sizes]] * (len(self.sizes) > 1)
        found += [["divisible", size, divisor] for size in self.sizes for divisor in _DIVISORS]
        for tiling in self._tilings:
            won = Counter(tuple(int(self._tiles[knob][index]) for knob in tiling.values()) for index in winners)
            for tile, _ in won.most_common(_MOST_TILE_SHAPES):
                found += [[kind, dict(zip(tiling, tile, strict=True)), self._units] for kind in ("waves", "fill")]
        return found, _matrix(found, columns(contexts, self._shapes), len(contexts))

    def _products(self) -> list[Feature]:
        groups = dict.fromkeys([*combinations(self.sizes, 2), tuple(self.sizes)])
        return [["product", *group] for group in groups if len(group) > 1]

    def _evidence_for(self, units: int) -> float:
        """How well the idle part of a last wave explains the times, if the device has this many multiprocessors."""
        shapes = {name: column[:, None] for name, column in self._shapes.items()}
        measured = np.isfinite(self._landscape.loss)
        loss = _interaction(np.minimum(self._landscape.loss, 1), measured)
        evidence = 0.0
        for tiling in self._tilings:
            tiles = {size: self._tiles[knob] for size, knob in tiling.items()}
            idle = _interaction(-np.log(evaluate(["fill", tiles, units], shapes)), measured)
            evidence = max(evidence, float((idle * loss).sum() / (np.linalg.norm(idle) + 1e-9)))
        return evidence


def columns(rows: Sequence[Json], like: Columns | None = None) -> Columns:
    """Floats for a name that is a number in every row, and objects for any other."""
    found = {}
    for name in like or sorted(set().union(*rows), key=lambda name: (len(name), name)):
        values = [row.get(name) for row in rows]
        numeric = like[name].dtype == float if like else all(map(is_number, values))
        found[name] = np.array(values, dtype=float if numeric else object)
    return found


def _flat(config: Json, prefix: str = "") -> Json:
    flat: Json = {}
    for name, value in config.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = canonical(value) if isinstance(value, list) else value
    return flat


def _plain_features(table: Columns) -> list[Feature]:
    found: list[Feature] = []
    for name, column in table.items():
        if len(values := dict.fromkeys(column)) > 1:
            found += [["value", name]] if column.dtype == float else [["is", name, value] for value in values]
    return found


def _matrix(features: Sequence[Feature], table: Columns, rows: int) -> np.ndarray:
    return np.array([evaluate(feature, table) for feature in features], dtype=float).reshape(len(features), rows).T


def _logarithm(values: np.ndarray) -> np.ndarray:
    return np.arcsinh(values)  # which also takes zero and negative numbers


def _sizes(shapes: Columns) -> list[str]:
    """Whole, positive and varying. Of a size and a stride that always equals it, the shorter name stays."""
    found: dict[bytes, str] = {}
    for name, column in shapes.items():
        if column.dtype == float and column.min() >= 1 and column.max() > column.min() and not (column % 1).any():
            found.setdefault(column.tobytes(), name)
    return list(found.values())[:_MOST_SIZES]


def _tile_knobs(knobs: Columns) -> Columns:
    """A config that lacks the knob, as a library call does, counts as having the largest tile."""
    tiles = {}
    for name, column in knobs.items():
        numbers = [float(value) for value in column if isinstance(value, int | float)]
        if len(set(numbers)) > 1 and min(numbers) >= 1 and max(numbers) >= _SMALLEST_TILE:
            tiles[name] = np.array(
                [value if isinstance(value, int | float) else max(numbers) for value in column], float
            )
    return tiles


def _cuts(sizes: list[str], tiles: Columns) -> Iterator[tuple[str, str]]:
    """A size's tile is the largest knob named after it. One that has none may be cut by any knob that is left."""
    named = {size: [knob for knob in tiles if _is_named_after(knob, size)] for size in sizes}
    spare = [knob for knob in tiles if not any(knob in knobs for knobs in named.values())]
    for size, knobs in named.items():
        chosen = [max(knobs, key=lambda knob: np.log(tiles[knob]).mean())] if knobs else spare
        yield from ((size, knob) for knob in chosen)


def _is_named_after(knob: str, size: str) -> bool:
    """As BLOCK_M and BM are after M, and TILE_ROWS after n_rows."""
    last, word = (re.split(r"[\W_]+", name.lower())[-1] for name in (knob, size))
    return last in (word, f"b{word}")


def _interaction(values: Any, measured: np.ndarray) -> np.ndarray:
    """What is left once each shape's mean and each config's mean are taken out."""
    values = np.where(measured, values, 0)
    for axis in (0, 1):
        means = values.sum(axis, keepdims=True) / np.maximum(measured.sum(axis, keepdims=True), 1)
        values = np.where(measured, values - means, 0)
    return values
