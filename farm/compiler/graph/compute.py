"""Says how each node computes one element of its result, in TVM's tensor expressions.

A lazy value is a function from indices to an expression, so nodes fuse by calling each other. Only reductions and the
results that many elements share become TVM blocks of their own.

A kernel's stored key hashes its blocks' names ("peak", "total", "matmul" and so on) and the exact expressions, down to
the order of their operands. Changing either loses the winners of the kernels that use them.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from tvm import te, tirx

from farm.compiler.graph import pointwise, scalars, sums
from farm.compiler.graph.elementary import ElementaryFunctions, clamp
from farm.compiler.graph.nodes import IntPair, Node, Shape, View, inverse
from farm.compiler.graph.operands import Index, LazyValue, Operands
from farm.compiler.graph.quantised_weights import Dequantization
from farm.compiler.graph.scalars import Expr, constant, like, opaque, working_dtype
from farm.compiler.graph.sizes import Size
from farm.compiler.graph.variables import in_tir, shape_in_tir

_Term = Callable[[Index, Index], Expr]  # from the index of a result and the steps of its reduction
_ROUNDER = 1.5 * 2**23  # around which float32 holds exactly the integers


class NodeExpressions:
    """Builds the lazy values of one kernel's nodes.

    A node is computed by the method of its name, which takes the node and then its arguments. Node names are part of
    stored keys, so those methods must not be renamed. Pointwise operators and plain reductions share a method each.
    """

    def __init__(self, operands: Operands, device: str, subnormal_softmax: bool) -> None:
        self._operands, self._read = operands, operands.read
        self._device, self._subnormal_softmax = device, subnormal_softmax
        self._names: Counter[str] = Counter()

    def value_of(self, node: Node) -> LazyValue:
        if node.name in pointwise.POINTWISE:
            return self._pointwise(node)
        if node.name in ("sum", "mean", "amax", "amin"):
            return self._reduction(node, *node.args)
        return getattr(self, node.name.removeprefix("_unsafe_"))(node, *node.args)

    def block(self, name: str, shape: Shape, value: LazyValue) -> te.Tensor:
        """Makes a TVM block that stores `value`. A name that is already taken gets a number."""
        self._names[name] += 1
        unique = name if self._names[name] == 1 else f"{name}_{self._names[name]}"
        return te.compute(shape_in_tir(shape), lambda *index: value(index), name=unique)

    def stored(self, name: str, shape: Shape, value: LazyValue) -> LazyValue:
        """Stores `value` in a block of its own, and returns the value that loads it. A scalar is stored as one item."""
        tensor = self.block(name, shape or (1,), value if shape else lambda _: value(()))
        return lambda index: tensor(*(index or (0,)))

    def _chosen(self, condition: Expr, first: Callable[[], Expr], second: Callable[[], Expr]) -> Expr:
        """Returns the first value where the condition holds, and else the second. The other one reads no memory."""
        return tirx.if_then_else(condition, first(), second())

    def _pointwise(self, node: Node) -> LazyValue:
        """Applies an operator of `pointwise.py`."""
        dtype = node.dtype if node.name == "where" else node.operands()[-1].dtype
        operator, operands = self._operator(node.name, dtype), self._operands.of_pointwise(node, dtype)
        return lambda index: operator(*operands(index))

    def _operator(self, name: str, dtype: torch.dtype) -> pointwise.Operator:
        operator = pointwise.operator(name, working_dtype(dtype), self._device)
        assert operator, f"a rule added a node {name} of {dtype}"
        return operator

    def copy(self, node: Node, x: View) -> LazyValue:
        return self._read(x)

    def cast(self, node: Node, x: View, _: str) -> LazyValue:
        operands = self._operands.of_pointwise(node, x.dtype)
        return lambda index: scalars.convert(operands(index)[0], node.dtype)

    def scale_shift(self, node: Node, *_: View) -> LazyValue:
        """Computes `x * scale + shift` for a bfloat16 `x`, which unlike a cast's operand is not rounded first."""
        x, scale, shift = map(self._read, node.args)
        return lambda index: x(index) * scale(index) + shift(index)

    def quantize(self, node: Node, x: View, *_: Any) -> LazyValue:
        """Computes `clamp(round(x) + zero, low, high)` as 8-bit integers.

        Adding `_ROUNDER` leaves the rounded number in the lowest bits, and unlike TVM's own rounding it vectorises. The
        usual NaN has zeros there, and so becomes 0, as in PyTorch.
        """
        operands = self._operands.of_pointwise(node, x.dtype)

        def value(index: Index) -> Expr:
            number, zero, low, high, dtype = operands(index)
            bounded = opaque(clamp(opaque(number), low - zero, high - zero))
            return scalars.reinterpret("int32", opaque(bounded + like(low, _ROUNDER)) + zero).astype(dtype)

        return value

    def arange(self, node: Node, start: int, step: int, *_: Any) -> LazyValue:
        first, stride = (tirx.convert(in_tir(number)).astype("int64") for number in (start, step))
        return lambda index: first + index[0].astype("int64") * stride if node.shape else first

    def cat(self, node: Node, parts: Sequence[View], axis: int) -> LazyValue:
        def value(index: Index, first: int = 0) -> Expr:
            start, end = (in_tir(sum(part.shape[axis] for part in parts[:count])) for count in (first, first + 1))
            here = partial(self._read(parts[first]), [*index[:axis], index[axis] - start, *index[axis + 1 :]])
            if first == len(parts) - 1:
                return here()
            return self._chosen(index[axis] < end, here, partial(value, index, first + 1))

        return value

    def by_heads(self, node: Node, x: View, width: int) -> LazyValue:
        """Lays a matrix out as [head, row, column], where each head has `width` of its columns."""
        return lambda index: self._read(x)([index[1], index[0] * width + index[2]])

    def pad(self, node: Node, x: View, widths: Sequence[IntPair], fill: float) -> LazyValue:
        return self._padded(self._read(x), shape_in_tir(x.shape), widths, constant(fill, working_dtype(x.dtype)))

    def _padded(self, value: LazyValue, shape: Shape, widths: Sequence[IntPair], fill: Expr) -> LazyValue:
        """Surrounds a value of that shape with `fill`. `widths` holds the amounts before and after each axis."""

        def element(index: Index) -> Expr:
            inner = partial(value, [at - before for at, (before, _) in zip(index, widths, strict=True)])
            tests = [index[axis] >= before for axis, (before, _) in enumerate(widths) if before > 0]
            tests += [index[axis] < shape[axis] + before for axis, (before, after) in enumerate(widths) if after > 0]
            return self._chosen(reduce(tirx.And, tests), inner, lambda: fill) if tests else inner()

        return element

    def _reduction(self, node: Node, x: View, axes: Sequence[int]) -> LazyValue:
        """Computes a sum, mean, maximum or minimum.

        Floats are compared through `scalars.sort_key`, so that NaN propagates. That key puts NaN above all, so their
        minimum is taken as the negated maximum of the negated values.
        """
        source, dtype = self._read(x), working_dtype(x.dtype)
        summed, ranges = node.name in ("sum", "mean"), [x.shape[axis] for axis in axes]

        def term(index: Index, steps: Index) -> Expr:
            value = source([steps[axes.index(axis)] if axis in axes else at for axis, at in enumerate(index)])
            if summed:
                return value
            return scalars.sort_key(value * -1 if node.name == "amin" and "float" in dtype else value)

        if summed:
            limit = sums.MAX_ROW_TERMS if node.kind == "row" else sums.MAX_STRIDED_TERMS
            total = self._summed(node.name, node.shape, ranges, term, x.dtype, limit)
            return total if node.name == "sum" else lambda index: total(index) * _share(math.prod(ranges), dtype)
        combine = te.min if node.name == "amin" and "float" not in dtype else te.max
        total = self._reduced(node.name, node.shape, ranges, term, combine)
        sign = -1 if node.name == "amin" and "float" in dtype else 1
        return lambda index: scalars.from_sort_key(total(index), dtype) * constant(sign, dtype)

    def _reduced(self, name: str, shape: Shape, ranges: Sequence[int], term: _Term, combine: Any) -> LazyValue:
        """Stores a reduction of `term(index, steps)` in a block, and returns its value.

        `ranges` holds the extents that the steps run over. An extent of 1 gets no loop.
        """
        axes = [
            te.reduce_axis((0, in_tir(extent)), f"k{n}") if extent != 1 else None for n, extent in enumerate(ranges)
        ]
        steps, moving = [0 if axis is None else axis.var for axis in axes], [x for x in axes if x is not None]
        return self.stored(name, shape, lambda i: combine(term(i, steps), axis=moving) if moving else term(i, steps))

    def _summed(
        self, name: str, shape: Shape, ranges: Sequence[int], term: _Term, dtype: torch.dtype, limit: int
    ) -> LazyValue:
        """Stores a sum as `_reduced` does, with more bits if it has more terms than `limit` allows."""
        terms = math.prod(ranges)  # a length that is known only at run time may be any
        way = sums.accumulation(dtype, 2**31 if isinstance(terms, Size) else terms, limit, self._device)
        totals = [self._reduced(name, shape, ranges, _composed(part, term), te.sum) for part in way.parts]
        return lambda index: way.join(*(total(index) for total in totals))

    def _over_rows(self, name: str, x: View, value: LazyValue, *, largest: bool = False) -> LazyValue:
        """Adds `value` up along the last axis of `x`, or takes the largest, and broadcasts that back along the axis."""
        reduction = name, (*x.shape[:-1], 1), x.shape[-1:], lambda i, k: value([*i[:-1], *k])
        total = self._reduced(*reduction, te.max) if largest else self._summed(*reduction, x.dtype, sums.MAX_ROW_TERMS)
        # Over a row of one, the result is the element itself, which the simplifier would cancel against it.
        return lambda index: opaque(total([*index[:-1], 0])) if x.shape[-1] == 1 else total([*index[:-1], 0])

    def _per_row(self, name: str, shape: Shape, value: LazyValue) -> LazyValue:
        """Stores a value that is the same along the last axis, so that it is computed once for each row."""
        stored = self.stored(name, (*shape[:-1], 1), value)
        return lambda index: stored([*index[:-1], 0])

    def softmax(self, node: Node, x: View, mask: View | None, scale: float, safe: bool) -> LazyValue:
        """Computes the softmax of `x * scale + mask` along the last axis.

        TVM starts a maximum from the lowest finite number, so a fully masked row sums to zero. Such a row gives zeros
        if `safe`, which is attention's form, and otherwise NaN. As in PyTorch, attention has no subnormal weights.
        """
        functions = ElementaryFunctions(self._device)
        exp = functions.exp if self._subnormal_softmax and not safe else functions.normal_exp

        def score(index: Index) -> Expr:
            value = self._read(x)(index)
            value = value * (like(value, scale) if scale else opaque(like(value, 0)))
            return value + self._read(mask)(index).astype(scalars.dtype_of(value)) if mask else value

        def inverse_total(index: Index) -> Expr:
            one, zero = like(total(index), 1), like(total(index), 0)
            return tirx.Select(tirx.EQ(total(index), zero), zero, one / total(index)) if safe else one / total(index)

        def at_least_finite(index: Index) -> Expr:  # a row of one has no reduction to start from that number
            value = score(index)
            return tirx.max(value, tirx.min_value(scalars.dtype_of(value)))

        # These blocks' names are part of stored keys.
        peak = self._over_rows("peak", x, at_least_finite if safe and x.shape[-1] == 1 else score, largest=True)
        powers = self.stored("exp", x.shape, lambda index: exp(score(index) - peak(index)))
        total = self._over_rows("total", x, powers)
        factor = self._per_row("factor", x.shape, inverse_total)
        return lambda index: powers(index) * factor(index)

    def layer_norm(self, node: Node, x: View, weight: View | None, bias: View | None, epsilon: float) -> LazyValue:
        """Normalises along the last axis in two passes: the mean, and then the squared deviations from it."""
        source, dtype = self._read(x), working_dtype(x.dtype)
        share, rsqrt = _share(x.shape[-1], dtype), self._operator("rsqrt", x.dtype)

        def centred(index: Index) -> Expr:
            return source(index) - total(index) * share

        def normalised(index: Index) -> Expr:
            value = centred(index) * factor(index)
            value = value * self._read(weight)(index[-1:]).astype(dtype) if weight else value
            return value + self._read(bias)(index[-1:]).astype(dtype) if bias else value

        # These blocks' names are part of stored keys.
        total = self._over_rows("total", x, source)
        squares = self._over_rows("squares", x, lambda index: centred(index) * centred(index))
        factor = self._per_row("factor", x.shape, lambda i: rsqrt(squares(i) * share + constant(epsilon, dtype)))
        return normalised

    def matmul(self, node: Node, a: View, b: View, bias: View | None, order: Sequence[int], *_: Any) -> LazyValue:
        """Computes `a @ b + bias`, stored with its axes permuted by `order`, in a wider dtype if one is named."""
        multiply, add = (self._operator(name, a.dtype) for name in ("mul", "add"))
        weight = self._dequantized(b, form) if (form := Dequantization.of(node)) else self._read(b)

        def logical(index: Index) -> list[Expr]:
            return [index[axis] for axis in inverse(order)]

        def term(index: Index, k: Index) -> Expr:
            *batch, i, j = logical(index)
            left, right = self._read(a)([*batch, i, *k]), weight([*batch, *k, j])
            if a.dtype.itemsize == 1 and node.dtype == torch.int32:  # the rules keep these sums within 32 bits
                return left.astype("int32") * right.astype("int32")
            return multiply(left, right)

        product = self._summed("matmul", node.shape, a.shape[-1:], term, a.dtype, sums.MAX_PRODUCTS)
        return (lambda index: add(product(index), self._read(bias)(logical(index)))) if bias else product

    def _dequantized(self, integers: View, form: Dequantization) -> LazyValue:
        def value(index: Index) -> Expr:
            number = self._read(integers)(index).astype("int32")
            if form.bits == 4:
                number = ((number & 15) ^ 8) - 8 if integers.dtype.is_signed else number & 15
            number, place = opaque(number).astype("float32"), [index[0] // (integers.shape[0] // form.groups), index[1]]
            for apply, x in zip((tirx.Sub, tirx.Mul, tirx.Add), form.parameters, strict=True):
                if x is not None:
                    operand = self._read(x)(place).astype("float32") if isinstance(x, View) else like(number, x)
                    number = apply(number, operand)
            return number

        return value

    def conv(self, node: Node, x: View, weight: View, bias: View | None, *geometry: Any) -> LazyValue:
        """Convolves an NHWC image with an OIHW weight. `geometry` is the stride, padding, dilation and group count."""
        stride, widths, dilation, groups = geometry
        pad = [before for before, _ in widths]
        filters, channels, *window = weight.shape
        zero = constant(0, working_dtype(x.dtype))
        pixel = self._window(node, x.shape, self._read(x), window, stride, pad, dilation, zero)

        def term(index: Index, k: Index) -> Expr:
            first = index[3] // (filters // groups) * channels if groups > 1 else 0
            return pixel(index, k, first + k[2]) * self._read(weight)([index[3], k[2], k[0], k[1]])

        product = self._summed("conv", node.shape, (*window, channels), term, x.dtype, sums.MAX_PRODUCTS)
        return (lambda index: product(index) + self._read(bias)(index[3:])) if bias else product

    def max_pool(
        self, node: Node, x: View, window: IntPair, stride: IntPair, pad: IntPair, dilation: IntPair, _: bool
    ) -> LazyValue:
        dtype = working_dtype(x.dtype)
        pixel = self._window(node, x.shape, self._read(x), window, stride, pad, dilation, constant(-math.inf, dtype))
        key = self._reduced("pool", node.shape, window, lambda i, k: scalars.sort_key(pixel(i, k, i[3])), te.max)
        return lambda index: scalars.from_sort_key(key(index), dtype)

    def average_pool(self, node: Node, x: View, window: IntPair, stride: IntPair, pad: IntPair, _: bool) -> LazyValue:
        """Divides each sum by the size of the whole window, even where that reaches past the image."""
        dtype = working_dtype(x.dtype)
        pixel = self._window(node, x.shape, self._read(x), window, stride, pad, (1, 1), constant(0, dtype))
        total = self._summed(
            "pool", node.shape, window, lambda i, k: pixel(i, k, i[3]), x.dtype, sums.MAX_STRIDED_TERMS
        )
        return lambda index: total(index) * constant(1 / math.prod(window), dtype)

    def _window(
        self,
        node: Node,
        shape: Shape,
        image: LazyValue,
        window: IntPair,
        stride: IntPair,
        pad: IntPair,
        dilation: IntPair,
        fill: Expr,
    ) -> Callable[[Index, Index, Expr], Expr]:
        """Returns a function from (output index, place in the window, channel) to an element of the padded image.

        `pad` is the padding above and to the left. The other two sides get as much as the last window needs.
        """
        reach = [(node.shape[1 + n] - 1) * stride[n] + (window[n] - 1) * dilation[n] + 1 for n in (0, 1)]
        beyond: list[Any] = [reach[n] - pad[n] - shape[1 + n] for n in (0, 1)]
        after = [x if isinstance(x, Size) else max(0, x) for x in beyond]  # a run-time width may crop
        widths = [(0, 0), *zip(pad, after, strict=True), (0, 0)]
        if any(map(any, widths)):
            padded_shape = tuple(extent + sum(width) for extent, width in zip(shape, widths, strict=True))
            signs = [(before, 1 if isinstance(x, Size) else x) for before, x in widths]  # only its sign is needed
            image = self.stored("pad", padded_shape, self._padded(image, shape_in_tir(shape), signs, fill))
        return lambda i, k, channel: image(
            [i[0], *(i[1 + n] * stride[n] + k[n] * dilation[n] for n in (0, 1)), channel]
        )

    def embedding(self, node: Node, table: View, ids: View, *_: Any) -> LazyValue:
        return lambda index: self._look_up(table, [self._read(ids)(index[:-1]), index[-1]], [0])

    def gather(self, node: Node, x: View, axis: int, ids: View) -> LazyValue:
        axis %= len(x.shape)
        return lambda index: self._look_up(x, [*index[:axis], self._read(ids)(index), *index[axis + 1 :]], [axis])

    def index_select(self, node: Node, x: View, axis: int, ids: View) -> LazyValue:
        axis %= len(x.shape)
        chosen = self._read(ids)
        return lambda index: self._look_up(
            x, [*index[:axis], chosen(index[axis : axis + len(ids.shape)]), *index[axis + 1 :]], [axis]
        )

    def index(self, node: Node, x: View, indices: Sequence[View | None]) -> LazyValue:
        """Indexes `x` with tensors, in which a negative position counts from the end.

        As in NumPy, the indices' axes replace the indexed axes if those are adjacent, and otherwise come first.
        """
        given = {axis: ids for axis, ids in enumerate(indices) if ids}
        rank = len(node.shape) - len(x.shape) + len(given)
        first = min(given) if max(given) - min(given) < len(given) else 0

        def value(index: Index) -> Expr:
            own, position = index[first : first + rank], [*index[:first], *index[first + rank :]]
            for axis, ids in given.items():
                at = self._read(ids)(own[rank - len(ids.shape) :])
                position.insert(axis, tirx.Select(at < 0, at + in_tir(x.shape[axis]), at))
            return self._look_up(x, position, list(given))

        return value

    def _look_up(self, x: View, position: Index, checked: Sequence[int]) -> Expr:
        """Reads `x` at a position whose `checked` axes come from the data.

        A kernel cannot raise, so out of range it reads nothing and gives NaN, or zero for integers.
        """
        narrow = [at.astype("int32") if axis in checked else at for axis, at in enumerate(position)]
        missing = constant(math.nan if x.dtype.is_floating_point else 0, working_dtype(x.dtype))
        return self._chosen(self._in_range(x, position, checked), partial(self._read(x), narrow), lambda: missing)

    def _in_range(self, x: View, position: Index, checked: Sequence[int]) -> Expr:
        extents = shape_in_tir(x.shape)
        return tirx.all(*(tirx.And(position[axis] >= 0, position[axis] < extents[axis]) for axis in checked))


def _share(count: int, dtype: str) -> Expr:
    """Returns 1 / count."""
    return constant(1, dtype) / in_tir(count).astype(dtype) if isinstance(count, Size) else constant(1 / count, dtype)


def _composed(function: Callable[[Expr], Expr], term: _Term) -> _Term:
    return lambda index, steps: function(term(index, steps))
