"""Implements Winograd's F(m x m, 3 x 3): a 3 x 3 convolution as (m + 2)^2 matmuls, with 2.25 or 4 times fewer products.

The output is cut into tiles of m x m pixels. The input of each tile, and each filter, is transformed to (m + 2)^2
points. For each point, a matmul multiplies tiles by filters, and a last transform turns the products into pixels.

The matmul is an ordinary kernel. The two transforms around it are straight-line code over vectors of channels, with
nothing to tune. The `transform_*` functions are their PyTorch forms, and the `*_loops` functions their TVM forms.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from tvm import tirx

from farm.compiler.graph.scalars import Expr

LANES = 16  # a cache line of float32

# These are the interpolation points for each m. They give several times less error than the textbook's 0, ±1, ±2.
_POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, 0.625, -0.625, 1.5, -1.5)}
# Transformed weights are 4 and 1.8 times as large, so each must serve enough tiles to repay loading it from memory.
_MIN_TILES = {4: 32, 2: 16}
_MAX_TRANSFORMED_ELEMENTS = 2**22


class _Matrices(NamedTuple):
    """Holds the three transforms, which the literature calls B^T, G and A^T."""

    input: np.ndarray
    weight: np.ndarray
    output: np.ndarray


def tile_size(output_shape: Sequence[int], channels: int) -> int | None:
    """Returns the m to use for an NHWC output, or None where a direct convolution is faster."""
    filters = output_shape[3]
    if min(channels, filters) < 48 or channels % LANES or filters % LANES:
        return None
    for m, fewest in _MIN_TILES.items():
        tiles = math.prod(tile_grid(output_shape, m))
        if tiles >= fewest:
            return m if (m + 2) ** 2 * tiles * max(channels, filters) <= _MAX_TRANSFORMED_ELEMENTS else None
    return None


def tile_grid(output_shape: Sequence[int], m: int) -> tuple[int, int, int]:
    """Returns the numbers of images, of rows of tiles and of columns of tiles that cover an NHWC output."""
    return output_shape[0], -(-output_shape[1] // m), -(-output_shape[2] // m)


# This function's name becomes a node's name, so it must not change.
def transform_weight(weight: torch.Tensor, m: int) -> torch.Tensor:
    """Transforms an OIHW weight to [point, channel, filter]."""
    g = _matrices(m).weight
    taps = weight.permute(2, 3, 1, 0).reshape(9, -1)
    return (weight.new_tensor(np.kron(g, g)) @ taps).view(-1, weight.shape[1], weight.shape[0])


def transform_input(x: torch.Tensor, m: int, padding: Sequence[int], grid: Sequence[int]) -> torch.Tensor:
    """Transforms an NHWC image to [point, tile, channel]. `padding` is that above and to the left."""
    bottom, right = (grid[axis] * m + 2 - x.shape[axis] - padding[axis - 1] for axis in (1, 2))
    padded = torch.nn.functional.pad(x, (0, 0, padding[1], right, padding[0], bottom))
    b = x.new_tensor(_matrices(m).input)
    points = torch.einsum("ai,bj,nhwcij->abnhwc", b, b, padded.unfold(1, m + 2, m).unfold(2, m + 2, m))
    return points.reshape((m + 2) ** 2, -1, x.shape[3])


def transform_output(products: torch.Tensor, m: int, shape: Sequence[int]) -> torch.Tensor:
    """Transforms products of [point, tile, filter] to an NHWC image of that shape."""
    a, grid = products.new_tensor(_matrices(m).output), tile_grid(shape, m)
    tiles = torch.einsum("ia,jb,abnhwc->nhiwjc", a, a, products.reshape(m + 2, m + 2, *grid, shape[3]))
    return tiles.reshape(shape[0], grid[1] * m, grid[2] * m, shape[3])[:, : shape[1], : shape[2]]


Load = Callable[[Sequence[Expr]], Expr]
Store = Callable[[Sequence[Expr], Expr], tirx.Stmt]


def input_loops(
    load: Load, store: Store, shape: Sequence[int], m: int, padding: Sequence[int], grid: Sequence[int]
) -> tirx.Stmt:
    """Returns TVM loops that do what `transform_input` does, reading through `load` and writing through `store`."""

    def tile(number: Expr, image: Expr, top: Expr, left: Expr, channel: Expr) -> Iterator[tirx.Stmt]:
        def pixel(i: int, j: int) -> Expr:
            y, x = top + (i - padding[0]), left + (j - padding[1])
            inside = tirx.all(y >= 0, y < shape[1], x >= 0, x < shape[2])
            return tirx.if_then_else(inside, load([image, y, x, channel]), tirx.const(0, "float32"))

        return _transform_tile(_matrices(m).input, pixel, lambda a, b, v: store([a * (m + 2) + b, number, channel], v))

    return _over_tiles(grid, m, shape[3], tile)


def output_loops(load: Load, store: Store, m: int, shape: Sequence[int]) -> tirx.Stmt:
    """Returns TVM loops that do what `transform_output` does, reading through `load` and writing through `store`."""

    def tile(number: Expr, image: Expr, top: Expr, left: Expr, channel: Expr) -> Iterator[tirx.Stmt]:
        def store_pixel(i: int, j: int, value: Expr) -> tirx.Stmt:
            inside = tirx.all(top + i < shape[1], left + j < shape[2])
            return tirx.IfThenElse(inside, store([image, top + i, left + j, channel], value), None)

        return _transform_tile(_matrices(m).output, lambda a, b: load([a * (m + 2) + b, number, channel]), store_pixel)

    return _over_tiles(tile_grid(shape, m), m, shape[3], tile)


def _over_tiles(grid: Sequence[int], m: int, channels: int, tile: Callable[..., Iterator[tirx.Stmt]]) -> tirx.Stmt:
    """Puts the statements that `tile` yields in a parallel loop over tiles, vectorised over channels."""
    number, group, lane = (tirx.Var(name, "int32") for name in ("tile", "group", "lane"))
    _, rows, columns = grid
    corner = number // (rows * columns), number // columns % rows * m, number % columns * m
    body = tirx.SeqStmt(list(tile(number, *corner, group * LANES + lane)))
    body = tirx.For(lane, 0, LANES, tirx.ForKind.VECTORIZED, body)
    body = tirx.For(group, 0, channels // LANES, tirx.ForKind.SERIAL, body)
    return tirx.For(number, 0, math.prod(grid), tirx.ForKind.PARALLEL, body)


def _transform_tile(
    matrix: np.ndarray, element: Callable[[int, int], Expr], store: Callable[[int, int, Expr], tirx.Stmt]
) -> Iterator[tirx.Stmt]:
    """Yields statements that store matrix @ element @ matrix.T, and compute each intermediate value only once."""
    rows, size = matrix.shape
    half: dict[tuple[int, int], Any] = {}
    for j in range(size):
        column = [tirx.Var(f"x{i}{j}", "float32") for i in range(size)]
        yield from (tirx.Bind(name, element(i, j)) for i, name in enumerate(column))
        for a in range(rows):
            half[a, j] = tirx.Var(f"h{a}{j}", "float32")
            yield tirx.Bind(half[a, j], _combine(matrix[a], column))
    for a, b in product(range(rows), repeat=2):
        result = tirx.Var(f"y{a}{b}", "float32")
        yield tirx.Bind(result, _combine(matrix[b], [half[a, j] for j in range(size)]))
        yield store(a, b, result)


def _combine(coefficients: np.ndarray, values: Sequence[Expr]) -> Expr:
    """Returns the weighted sum of the values, without the zero terms, and with those of weight 1 first."""
    terms = sorted(((float(c), v) for c, v in zip(coefficients, values, strict=True) if c), key=lambda t: t[0] != 1)
    return reduce(tirx.Add, [value * coefficient for coefficient, value in terms])


@cache
def _matrices(m: int) -> _Matrices:
    """Returns the Toom-Cook matrices for the interpolation points and the point at infinity."""
    points = np.array(_POINTS[m])
    others = [np.delete(points, j) for j in range(len(points))]
    scales = np.array([np.prod(point - rest) for point, rest in zip(points, others, strict=True)])
    return _Matrices(
        input=np.array([*(np.append(np.poly(rest)[::-1], 0) for rest in others), np.poly(points)[::-1]]),
        weight=np.vstack([np.vander(points, 3, increasing=True) / scales[:, None], [0, 0, 1]]),
        output=np.vstack([np.vander(points, m, increasing=True), np.eye(m)[-1]]).T,
    )
