"""Implements Winograd's F(m x m, 3 x 3): a 3 x 3 convolution as (m + 2)^2 matmuls, with 2.25 or 4 times fewer products.

The output is cut into tiles of m x m pixels. The input of each tile, and each filter, is transformed to (m + 2)^2
points. For each point, a matmul multiplies tiles by filters, and a last transform turns the products into pixels.

The matmul is an ordinary kernel. The two transforms around it are straight-line code over vectors of channels, with
nothing to tune. The `transform_*` functions are their PyTorch forms, and the `*_loops` functions their TVM forms.

The transforms mix all the pixels of a tile, so a NaN, an infinity or a huge value would reach outputs that do not read
it. The last transform therefore measures each tile, and convolves it directly if it is not finite, or if some of its
pixels are far smaller than others.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial, reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional
from tvm import tirx

from farm.compiler.graph.scalars import Expr, opaque

LANES = 16  # a cache line of float32

# These are the interpolation points for each m. They give several times less error than the textbook's 0, ±1, ±2.
_POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, 0.625, -0.625, 1.5, -1.5)}
# Transformed weights are 4 and 1.8 times as large, so each must serve enough tiles to repay loading it from memory.
_MIN_TILES = {4: 32, 2: 16}
_MAX_TRANSFORMED_ELEMENTS = 2**22
# A tile's spread is the sum of its magnitudes over the sum of each filter's smallest. It is about 200 on random data.
_MAX_SPREAD, _TINY = 8192.0, 2.0**-126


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
    padded = functional.pad(x, (0, 0, padding[1], right, padding[0], bottom))
    b = x.new_tensor(_matrices(m).input)
    points = torch.einsum("ai,bj,nhwcij->abnhwc", b, b, padded.unfold(1, m + 2, m).unfold(2, m + 2, m))
    return points.reshape((m + 2) ** 2, -1, x.shape[3])


def transform_output(
    products: torch.Tensor, m: int, shape: Sequence[int], x: torch.Tensor, taps: torch.Tensor, padding: Sequence[int]
) -> torch.Tensor:
    """Transforms products of [point, tile, filter] to an NHWC image of that shape.

    The tiles that spread too far come from the image `x` and the HWIO weight `taps` instead.
    """
    a, grid = products.new_tensor(_matrices(m).output), tile_grid(shape, m)
    tiles = torch.einsum("ia,jb,abnhwc->nhiwjc", a, a, products.reshape(m + 2, m + 2, *grid, shape[3]))
    out = tiles.reshape(shape[0], grid[1] * m, grid[2] * m, shape[3])[:, : shape[1], : shape[2]]
    sizes = out.abs().permute(0, 3, 1, 2)
    total = functional.avg_pool2d(sizes, m, ceil_mode=True, divisor_override=1).sum(1)
    least = -functional.max_pool2d(-sizes, m, ceil_mode=True).sum(1)
    if (even := total < least * _MAX_SPREAD + _TINY).all():
        return out
    bottom, right = (shape[axis] + 2 - x.shape[axis] - padding[axis - 1] for axis in (1, 2))
    padded = functional.pad(x, (0, 0, padding[1], right, padding[0], bottom))
    direct = functional.conv2d(padded.permute(0, 3, 1, 2), taps.permute(3, 2, 0, 1)).permute(0, 2, 3, 1)
    even = even.repeat_interleave(m, 1).repeat_interleave(m, 2)[:, : shape[1], : shape[2], None]
    return torch.where(even, out, direct)


Load = Callable[[Sequence[Expr]], Expr]
Store = Callable[[Sequence[Expr], Expr], tirx.Stmt]
Operand = tuple[Load, Sequence[int]]  # with its shape

_ZERO = tirx.const(0, "float32")


def input_loops(
    load: Load, store: Store, shape: Sequence[int], m: int, padding: Sequence[int], grid: Sequence[int]
) -> tirx.Stmt:
    """Returns TVM loops that do what `transform_input` does, reading through `load` and writing through `store`."""

    padded = _padded(load, shape, padding)

    def tile(number: Expr, image: Expr, top: Expr, left: Expr) -> tirx.Stmt:
        def vector(channel: Expr, _: Expr) -> Iterator[tirx.Stmt]:
            return _transform_tile(
                _matrices(m).input,
                lambda i, j: padded([image, top + i, left + j, channel]),
                lambda a, b, value: store([a * (m + 2) + b, number, channel], value),
            )

        return _over_channels(shape[3], vector)

    return _over_tiles(grid, m, tile)


def output_loops(
    load: Load, store: Store, m: int, shape: Sequence[int], x: Operand, taps: Operand, padding: Sequence[int]
) -> tirx.Stmt:
    """Returns TVM loops that do what `transform_output` does, reading through `load` and writing through `store`."""
    total, least, smallest = (_local(name, LANES) for name in ("total", "least", "smallest"))

    def tile(number: Expr, image: Expr, top: Expr, left: Expr) -> tirx.Stmt:
        def if_inside(i: Expr, j: Expr, *statements: tirx.Stmt) -> tirx.Stmt:
            return tirx.IfThenElse(tirx.all(top + i < shape[1], left + j < shape[2]), _block(statements), None)

        def vector(channel: Expr, lane: Expr) -> Iterator[tirx.Stmt]:
            def store_pixel(i: int, j: int, value: Expr) -> tirx.Stmt:
                size = tirx.abs(value)
                lower = tirx.BufferStore(smallest, tirx.min(smallest[lane], size) if i or j else size, [lane])
                return if_inside(
                    i, j, store([image, top + i, left + j, channel], value), _add(total, lane, size), lower
                )

            point = partial(_point, load, m, number, channel)
            yield from _transform_tile(_matrices(m).output, point, store_pixel)
            yield _add(least, lane, smallest[lane])

        def store_directly(i: Expr, j: Expr, channel: Expr, value: Expr) -> tirx.Stmt:
            return if_inside(i, j, store([image, top + i, left + j, channel], value))

        padded = _padded(*x, padding)
        direct = _direct_tile(lambda at: padded([image, top + at[0], left + at[1], at[2]]), taps, m, store_directly)
        even = opaque(_across_lanes(total) < _across_lanes(least) * _MAX_SPREAD + _TINY)
        zeros = _vector(lambda lane: _block(tirx.BufferStore(each, _ZERO, [lane]) for each in (total, least)))
        transformed, repaired = _over_channels(shape[3], vector), tirx.IfThenElse(tirx.Not(even), direct, None)
        return _block([*map(tirx.AllocBuffer, (total, least, smallest)), zeros, transformed, repaired])

    return _over_tiles(tile_grid(shape, m), m, tile)


def _direct_tile(pixel: Load, taps: Operand, m: int, store: Callable[..., tirx.Stmt]) -> tirx.Stmt:
    """Returns loops that convolve one tile directly, a row of it at a time. `pixel` takes a place within the tile."""
    (tap, (_, _, channels, filters)), sums = taps, _local("sums", m * LANES)

    def row(i: Expr, group: Expr) -> tirx.Stmt:
        def step(place: Expr, channel: Expr, lane: Expr) -> tirx.Stmt:
            r, s = place // 3, place % 3
            weight = tap([r, s, channel, group * LANES + lane])
            return _block(_add(sums, j * LANES + lane, pixel([i + r, j + s, channel]) * weight) for j in range(m))

        def finish(j: Expr, lane: Expr) -> tirx.Stmt:
            return store(i, j, group * LANES + lane, sums[j * LANES + lane])

        zeros = _loop(m * LANES, lambda n: tirx.BufferStore(sums, _ZERO, [n]))
        steps = _loop(9, lambda place: _loop(channels, lambda channel: _vector(partial(step, place, channel))))
        return _block([tirx.AllocBuffer(sums), zeros, steps, _loop(m, lambda j: _vector(partial(finish, j)))])

    return _loop(m, lambda i: _loop(filters // LANES, partial(row, i)))


def _point(load: Load, m: int, number: Expr, channel: Expr, a: int, b: int) -> Expr:
    return load([a * (m + 2) + b, number, channel])


def _padded(load: Load, shape: Sequence[int], padding: Sequence[int]) -> Load:
    """Returns a load of the NHWC image as if it were surrounded by zeros."""

    def pixel(index: Sequence[Expr]) -> Expr:
        y, x = index[1] - padding[0], index[2] - padding[1]
        inside = tirx.all(y >= 0, y < shape[1], x >= 0, x < shape[2])
        return tirx.if_then_else(inside, load([index[0], y, x, index[3]]), _ZERO)

    return pixel


def _over_tiles(grid: Sequence[int], m: int, tile: Callable[..., tirx.Stmt]) -> tirx.Stmt:
    """Returns a parallel loop over `tile`, which takes a tile's number, its image, and its top and left."""
    _, rows, columns = grid
    return _loop(
        math.prod(grid),
        lambda n: tile(n, n // (rows * columns), n // columns % rows * m, n % columns * m),
        tirx.ForKind.PARALLEL,
    )


def _over_channels(channels: int, vector: Callable[[Expr, Expr], Iterator[tirx.Stmt]]) -> tirx.Stmt:
    """Returns vectorised loops over the statements that `vector` yields for a channel and its lane."""
    return _loop(channels // LANES, lambda group: _vector(lambda lane: _block(vector(group * LANES + lane, lane))))


def _loop(extent: int, body: Callable[[Expr], tirx.Stmt], kind: Any = tirx.ForKind.SERIAL) -> tirx.Stmt:
    variable = tirx.Var("n", "int32")
    return tirx.For(variable, 0, extent, kind, body(variable))


def _vector(body: Callable[[Expr], tirx.Stmt]) -> tirx.Stmt:
    return _loop(LANES, body, tirx.ForKind.VECTORIZED)


def _block(statements: Iterable[tirx.Stmt]) -> tirx.Stmt:
    first, *rest = statements
    return tirx.SeqStmt([first, *rest]) if rest else first


def _local(name: str, size: int) -> Any:
    return tirx.decl_buffer((size,), "float32", name, scope="local")


def _add(buffer: Any, place: Expr, value: Expr) -> tirx.Stmt:
    return tirx.BufferStore(buffer, buffer[place] + value, [place])


def _across_lanes(buffer: Any) -> Expr:
    """Adds up a vector's lanes in a tree."""
    terms = [buffer[lane] for lane in range(LANES)]
    while half := len(terms) // 2:
        terms = [a + b for a, b in zip(terms[:half], terms[half:], strict=True)]
    return terms[0]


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
