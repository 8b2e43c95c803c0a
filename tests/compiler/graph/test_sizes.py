"""Tests run-time sizes against integers, and views of such sizes against PyTorch's."""

import itertools
import math
import operator
import random
from contextlib import suppress

import pytest
import torch

from farm.compiler.graph.builder import GraphBuilder
from farm.compiler.graph.nodes import contiguous_strides, memory_order
from farm.compiler.graph.sizes import Size, Symbol, UndecidedSizeError, resolved
from farm.compiler.graph.view_operators import symbolic_view
from tests.support.fused_kernels import assert_right, kernel_of, operand, symbols

M, N = symbols("mn", least=2)
VALUES = [{"m": m, "n": n, "i": i} for m, n, i in itertools.product((2, 3, 7), (2, 5, 64), (-4, 0, 9))]


def random_size(draw, depth=2):
    if not depth:
        return draw.choice([M, N, M, N, Size.of(Symbol("i")), draw.randint(-4, 6), 2])
    combine = draw.choice([operator.add, operator.add, operator.sub, operator.mul])
    return combine(random_size(draw, depth - 1), random_size(draw, draw.randrange(depth)))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "floordiv", "mod", "lt", "le", "gt", "ge"])
def test_an_answer_holds_for_all_values(name):
    draw, operation, answered = random.Random(0), getattr(operator, name), 0
    for _ in range(400):
        a, b = random_size(draw), draw.choice([random_size(draw, 1), draw.choice([-2, 1, 2, 3])])
        with suppress(UndecidedSizeError, ZeroDivisionError):
            if isinstance(a, Size) or isinstance(b, Size):
                result = operation(a, b)
                assert all(resolved(result, x) == operation(*resolved((a, b), x)) for x in VALUES), (a, b)
                answered += 1
    assert answered > 30


def test_equal_polynomials_are_equal_and_constants_are_integers():
    assert {(M + N) * (M - N), M * M - N * N} == {M * M - N * N}
    assert type((M + 3) - M) is int
    assert M != N


@pytest.mark.parametrize(
    "use", [int, float, range, lambda x: x // 2, lambda x: 7 % x, lambda x: x > 2, lambda x: x < N]
)
def test_a_question_without_one_answer_is_refused(use):
    with pytest.raises(UndecidedSizeError):
        use(M)


@pytest.mark.parametrize("extent", [M, M - 61, M - 100, M - N, (M - 100) * (N - 3)], ids=repr)
def test_the_order_of_axes_is_found_whatever_a_size_subtracts(extent):
    shape = (N, 3, extent, 2)
    assert memory_order(shape, contiguous_strides(shape)) == (0, 1, 2, 3)
    assert operand(*shape).is_contiguous


def test_a_kernel_takes_its_variables_in_the_order_of_its_graph():
    a, b, c = symbols("abc")
    build = GraphBuilder()
    build.in_tvm("pointwise", "arange", [b, a + b * c, (3,), "cpu"], (3,), torch.int64)
    assert_right(kernel_of(build), {"a": 2, "b": 3, "c": 5})


def numbered(view, values):
    """Returns the positions in its buffer that a view selects."""
    return view.on(torch.arange(resolved(view.node.size, values)), values)


def random_view(draw, extents):
    x = operand(*draw.choices(extents, k=draw.randint(1, 4)))
    axis = draw.randrange(len(x.shape))
    if draw.random() < 0.3 and x.shape[axis] != 1:
        x = x.narrow(axis, 1, x.shape[axis] - 1)
    if draw.random() < 0.2:
        x = x.expand((draw.choice(extents), *x.shape))
    return x.permute(draw.sample(range(len(x.shape)), len(x.shape))) if draw.random() < 0.4 else x


@pytest.mark.parametrize("extents", [(1, 2, 3, 4), (1, 2, 3, M, N)], ids=["fixed", "run-time"])
def test_a_reshape_is_a_view_exactly_where_pytorchs_is(extents):
    draw, values = random.Random(0), {"m": 5, "n": 11}
    for _ in range(500):
        x = random_view(draw, extents)
        factors = [*(x.shape if draw.random() < 0.7 else draw.sample(x.shape, len(x.shape))), 1]
        cuts = [0, *sorted(draw.choices(range(len(factors)), k=draw.randint(0, 3))), len(factors)]
        shape = [math.prod(factors[start:end]) for start, end in itertools.pairwise(cuts)]
        before, after = numbered(x, values), x.reshaped(shape)
        expected = before.reshape(resolved(shape, values))
        assert bool(after) == (expected.data_ptr() == before.data_ptr()), (x, shape)
        assert not after or torch.equal(numbered(after, values), expected)


def assert_same_view(name, x, args, values, function):
    """Each length of the result is a symbol of its own, as a rounded or clamped one is when traced."""
    expected = function(numbered(x, values), *resolved(args, values))
    parts = [expected] if torch.is_tensor(expected) else expected
    lengths = {f"length{n}": n for part in parts for n in part.shape}
    shapes = [tuple(symbols([f"length{n}" for n in part.shape], least=0)) for part in parts]
    views = symbolic_view(name, x, args, shapes)
    actual = [numbered(view, values | lengths) for view in ([views] if torch.is_tensor(expected) else views)]
    torch.testing.assert_close(actual, list(parts), msg=f"{name}{args} at {values}")


def test_a_slice_is_clamped_as_in_pytorch_or_refused():
    x, answered = operand(3, M).permute((1, 0)), 0
    bounds = [None, 0, 1, 4, -1, -2, -4, N, -N, M - 1, M - N, 2**63 - 1]
    for start, end, step, m, n in itertools.product(bounds[:-1], bounds, (1, 3), (2, 3, 7), (2, 5)):
        with suppress(UndecidedSizeError):
            assert_same_view("slice", x, [-2, start, end, step], {"m": m, "n": n}, torch.ops.aten.slice.Tensor)
            answered += 1
    assert answered > 1000


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("permute", [(-1, 0, 1)]),
        ("transpose", [-1, 1]),
        ("select", [1, -2]),
        ("select", [-1, N - 1]),
        ("select", [-3, 2]),
        ("unbind", [0]),
        ("split", [2, 1]),
        ("split_with_sizes", [[1, N - 2, 1], -1]),
    ],
)
def test_view_operators(name, args):
    x = operand(M + 1, 3, N).narrow(0, 1, M).permute((1, 0, 2))
    for values in VALUES[::3]:
        assert_same_view(name, x, args, values, getattr(torch.ops.aten, name))
