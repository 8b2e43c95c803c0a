"""Derives the features that the ensemble and the tree learn from, with no knowledge of the kernel.

Which arguments are sizes, which knobs are tile sizes, which knob tiles which size, and how many multiprocessors the
device has are all inferred from names, values and times.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations
from math import prod
from typing import Any

import numpy as np

from farm.canonical import Json, canonical
from farm.learning.slowdowns import SlowdownMatrix
from farm.runtime.heuristics.features import Feature, cdiv, evaluate, is_number

Columns = dict[str, np.ndarray]  # a table, with an array for each argument or knob
TileKnobBySize = dict[str, str]  # one way to tile a shape: for one or two sizes, the knob that is its tile size

_MAX_SIZES, _MAX_TILINGS, _MAX_TILE_SHAPES = 6, 48, 8
_MIN_TILE = 16  # a knob that never reaches this is taken to count warps or stages
_DIVISORS = (8, 16, 64, 128)
_MULTIPROCESSOR_COUNTS = (132, 40, 58, 72, 80, 108, 114, 128, 142, 148, 170, 188)  # of common GPUs; a tie picks 132


class FeatureBuilder:
    """Computes features for any shapes of the kernel that a slowdown matrix describes.

    The ensemble takes `pair_features`, which describe a shape and a config together. The tree takes `split_features`,
    which describe the shape alone. `sizes` names the arguments that are taken for problem sizes.
    """

    def __init__(self, matrix: SlowdownMatrix) -> None:
        self._shapes, knobs = _columns(matrix.contexts), _columns([_flatten(each) for each in matrix.configs])
        self._basic = _basic_features(self._shapes)
        self._config_features = _feature_matrix(_basic_features(knobs), knobs, len(matrix.configs))
        self.sizes = _sizes(self._shapes)
        self._tiles = _tile_knobs(knobs)
        self._size_knob_pairs = list(_size_knob_pairs(self.sizes, self._tiles))
        self._tilings = _tilings(self._size_knob_pairs)
        self._matrix = matrix
        self._multiprocessors = max(_MULTIPROCESSOR_COUNTS, key=self._wave_fit)

    def _shape_features(self, contexts: Sequence[Json]) -> np.ndarray:
        return _feature_matrix(self._basic + self._products(), _columns(contexts, self._shapes), len(contexts))

    def pair_features(self, contexts: Sequence[Json]) -> np.ndarray:
        """Returns the ensemble's inputs, on a logarithmic scale and indexed by [shape, config, feature].

        They are the shape's own features, the config's knobs, and how the two interact: the padding that whole tiles
        add, the number of waves, how full the waves are, and the area of a tile.
        """
        shapes = {name: column[:, None] for name, column in _columns(contexts, self._shapes).items()}
        # Each part is one feature, and broadcasts to [shape, config].
        parts = [*_signed_log(self._shape_features(contexts)).T[:, :, None]]
        parts += [*_signed_log(self._config_features).T[:, None, :]]
        padding = (
            cdiv(shapes[size], self._tiles[knob]) * self._tiles[knob] / shapes[size]
            for size, knob in self._size_knob_pairs
        )
        parts.append(np.log(prod(padding)))
        all_one_dimensional = len(self._tilings) == len(self._size_knob_pairs)
        for tiling in self._tilings:
            tiles = {size: self._tiles[knob] for size, knob in tiling.items()}
            parts.append(np.log(evaluate(["waves", tiles, self._multiprocessors], shapes)))
            if len(tiling) > 1 or all_one_dimensional:
                parts.append(np.log(evaluate(["fill", tiles, self._multiprocessors], shapes)))
                parts.append(np.log(prod(tiles.values())))
        full = (len(contexts), len(self._matrix.configs))
        return np.stack([np.broadcast_to(part, full) for part in parts], axis=-1, dtype=np.float32)

    def split_features(self, contexts: Sequence[Json], winners: Sequence[int]) -> tuple[list[Feature], np.ndarray]:
        """Returns the features that the tree may split on, simplest first, and their values as [shape, feature].

        `winners` has the index of the best config at each shape. A split sees no config, so the wave features are
        computed for the tile sizes that win most often.
        """
        found = self._basic + self._products()
        found += [["ratio", *pair] for pair in combinations(self.sizes, 2)]
        if len(self.sizes) > 1:
            found.append(["intensity", *self.sizes])
        found += [["divisible", size, divisor] for size in self.sizes for divisor in _DIVISORS]
        for tiling in self._tilings:
            won = Counter(tuple(int(self._tiles[knob][index]) for knob in tiling.values()) for index in winners)
            for tile, _ in won.most_common(_MAX_TILE_SHAPES):
                tiles = dict(zip(tiling, tile, strict=True))
                found += [[kind, tiles, self._multiprocessors] for kind in ("waves", "fill")]
        return found, _feature_matrix(found, _columns(contexts, self._shapes), len(contexts))

    def _products(self) -> list[Feature]:
        """Returns the product of each two sizes, and that of all sizes, as features."""
        groups = dict.fromkeys([*combinations(self.sizes, 2), tuple(self.sizes)])
        return [["product", *group] for group in groups if len(group) > 1]

    def _wave_fit(self, multiprocessors: int) -> float:
        """Scores how well the idle part of a last wave explains the losses, given this many multiprocessors.

        The score is proportional to the correlation between idleness and loss, for the tiling that correlates best. The
        means of shapes and configs are removed from both first, and losses are capped so that outliers do not decide.
        """
        shapes = {name: column[:, None] for name, column in self._shapes.items()}
        measured = np.isfinite(self._matrix.loss)
        loss = _double_centre(np.minimum(self._matrix.loss, 1), measured)
        best_fit = 0.0
        for tiling in self._tilings:
            tiles = {size: self._tiles[knob] for size, knob in tiling.items()}
            idle = _double_centre(-np.log(evaluate(["fill", tiles, multiprocessors], shapes)), measured)
            best_fit = max(best_fit, float((idle * loss).sum() / (np.linalg.norm(idle) + 1e-9)))
        return best_fit


def _columns(rows: Sequence[Json], like: Columns | None = None) -> Columns:
    """Transposes rows into columns: floats for a name that is a number in every row, and objects for any other.

    With `like`, the names and types are those of that table. Otherwise shorter names come first.
    """
    found = {}
    for name in like or sorted(set().union(*rows), key=lambda name: (len(name), name)):
        values = [row.get(name) for row in rows]
        numeric = like[name].dtype == float if like else all(map(is_number, values))
        found[name] = np.array(values, dtype=float if numeric else object)
    return found


def _flatten(config: Json, prefix: str = "") -> Json:
    """Flattens a config: nested knobs get dotted names, and lists become their canonical JSON."""
    flat: Json = {}
    for name, value in config.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = canonical(value) if isinstance(value, list) else value
    return flat


def _basic_features(table: Columns) -> list[Feature]:
    """Returns features for the columns that vary: a number as it is, and a category one-hot encoded."""
    found: list[Feature] = []
    for name, column in table.items():
        if len(values := dict.fromkeys(column)) > 1:
            found += [["value", name]] if column.dtype == float else [["is", name, value] for value in values]
    return found


def _feature_matrix(features: Sequence[Feature], table: Columns, rows: int) -> np.ndarray:
    """Evaluates features on a table, and returns their values as [row, feature]."""
    return np.array([evaluate(feature, table) for feature in features], dtype=float).reshape(len(features), rows).T


def _signed_log(values: np.ndarray) -> np.ndarray:
    """Returns asinh, which grows like a logarithm but also takes zero and negative numbers."""
    return np.arcsinh(values)


def _sizes(shapes: Columns) -> list[str]:
    """Returns the arguments that look like sizes: whole, positive and varying.

    Of arguments that are always equal, such as a size and a stride, only the one with the shortest name is kept.
    """
    found: dict[bytes, str] = {}
    for name, column in shapes.items():
        if column.dtype == float and column.min() >= 1 and column.max() > column.min() and not (column % 1).any():
            found.setdefault(column.tobytes(), name)
    return list(found.values())[:_MAX_SIZES]


def _tile_knobs(knobs: Columns) -> Columns:
    """Returns the knobs that look like tile sizes, with their value in each config.

    A config that lacks the knob, as a library call does, counts as having the largest tile.
    """
    tiles = {}
    for name, column in knobs.items():
        numbers = [float(value) for value in column if isinstance(value, int | float)]
        if len(set(numbers)) > 1 and min(numbers) >= 1 and max(numbers) >= _MIN_TILE:
            tiles[name] = np.array(
                [value if isinstance(value, int | float) else max(numbers) for value in column], float
            )
    return tiles


def _size_knob_pairs(sizes: list[str], tiles: Columns) -> Iterator[tuple[str, str]]:
    """Pairs each size with the knobs that may be its tile size.

    That is the largest of the knobs that are named after the size. If there is none, it is every knob that is named
    after no size.
    """
    named = {size: [knob for knob in tiles if _is_named_after(knob, size)] for size in sizes}
    unclaimed = [knob for knob in tiles if not any(knob in knobs for knobs in named.values())]
    for size, knobs in named.items():
        chosen = [max(knobs, key=lambda knob: np.log(tiles[knob]).mean())] if knobs else unclaimed
        yield from ((size, knob) for knob in chosen)


def _tilings(pairs: list[tuple[str, str]]) -> list[TileKnobBySize]:
    """Lists the ways to tile one size, and then the ways to tile two different sizes with two different knobs."""
    tilings = [{size: knob} for size, knob in pairs]
    for (size, knob), (other_size, other_knob) in combinations(pairs, 2):
        if size != other_size and knob != other_knob:
            tilings.append({size: knob, other_size: other_knob})
    return tilings[:_MAX_TILINGS]


def _is_named_after(knob: str, size: str) -> bool:
    """Tells whether a knob is named after a size, as BLOCK_M and BM are after M, and TILE_ROWS after n_rows."""
    last, word = (re.split(r"[\W_]+", name.lower())[-1] for name in (knob, size))
    return last in (word, f"b{word}")


def _double_centre(values: Any, measured: np.ndarray) -> np.ndarray:
    """Subtracts each config's mean and then each shape's, which leaves their interaction. Unmeasured entries are 0."""
    values = np.where(measured, values, 0)
    for axis in (0, 1):
        means = values.sum(axis, keepdims=True) / np.maximum(measured.sum(axis, keepdims=True), 1)
        values = np.where(measured, values - means, 0)
    return values
