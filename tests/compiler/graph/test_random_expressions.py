"""Compares seeded random expressions, which fuse into few kernels, with PyTorch.

Every operator here is correctly rounded, so the results must be identical, however special the values.
"""

import math
import operator
import random

import pytest
import torch
from torch.nn import functional

from tests.support.lowered import assert_identical
from tests.support.models import DEVICES

pytestmark = pytest.mark.usefixtures("inference")

WIDTH = 19  # two vectors and a tail
FLOATS = [0.0, 1.0, -1.0, 0.5, 2.0, -3.0, 0.1, 257.0, 60000.0, 1e9, 1e-9, math.inf, -math.inf, math.nan]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def special_values(dtype):
    if dtype.is_floating_point:
        return FLOATS
    info = torch.iinfo(dtype)
    return [0, 1, 2, 3, 64, 100, info.max, info.max - 1, info.max // 3, info.min, info.min + 1, info.min // 2]


def shifted(x):
    return functional.pad(x[:, 3:], (0, 3))


class Expressions:
    """Draws functions of a list of tensors. The list is short, so that the same operand often occurs twice."""

    def __init__(self, seed, dtype):
        self.random, self.dtype = random.Random(seed), dtype

    def number(self, depth):
        choose, dtype = self.random.choice, self.dtype
        if depth == 0:
            which = choose([0, 1])
            return lambda x: x[which]
        a, b, test = self.number(depth - 1), self.number(self.random.randrange(depth)), self.boolean(depth - 1)
        constant = choose([0, 1, -1, 0.5, 2] if dtype.is_floating_point else special_values(dtype))
        unary = choose([torch.neg, torch.abs, torch.relu, torch.sign, shifted, lambda x: x.clamp(1, 64)])
        binary = choose([operator.add, operator.sub, operator.sub, torch.maximum, torch.minimum])
        options = [
            lambda x: unary(a(x)),
            lambda x: binary(a(x), b(x)),
            lambda x: (a(x) + b(x)) - b(x),
            lambda x: a(x) * constant,
            lambda x: constant - a(x),
            lambda x: torch.where(test(x), a(x), b(x)),
            lambda x: test(x).to(dtype) * a(x),
            lambda x: a(x) - a(x).amax(1, keepdim=True),
        ]
        if dtype.is_floating_point:
            narrow = choose([torch.bfloat16, torch.float16])
            return choose(
                [*options, lambda x: a(x) / b(x).abs(), lambda x: a(x).floor(), lambda x: a(x).to(narrow).to(dtype)]
            )
        divisor, bitwise = choose([1, 2, 7, 64]), choose([operator.and_, operator.or_, operator.xor, operator.mul])
        options += [lambda x: a(x) // divisor, lambda x: a(x) % divisor, lambda x: bitwise(a(x), b(x))]
        return choose([*options, lambda x: a(x).to(torch.int8).to(dtype), lambda x: a(x) * b(x)])

    def boolean(self, depth):
        choose = self.random.choice
        compare, a = choose(COMPARISONS), self.number(depth)
        if depth == 0 or self.random.random() < 0.5:
            b = choose([a, self.number(0), lambda _: 0])
            return lambda x: compare(a(x), b(x))
        p, q = self.boolean(depth - 1), self.boolean(depth - 1)
        logical = choose([operator.and_, operator.or_, operator.xor, compare])
        return choose([lambda x: logical(p(x), q(x)), lambda x: ~p(x), lambda x: a(x).bool()])

    def tensor(self, device):
        values = self.random.choices(special_values(self.dtype), k=8 * WIDTH)
        exact = torch.tensor(values, dtype=torch.float64 if self.dtype.is_floating_point else torch.int64)
        return exact.to(device, self.dtype).view(8, WIDTH)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "int32", "uint8"])
@pytest.mark.parametrize("seed", range(2))
def test_a_random_expression_gives_what_pytorch_gives(seed, dtype, device):
    expressions = Expressions(f"{seed} {dtype}", getattr(torch, dtype))
    drawn = [*(expressions.number(3) for _ in range(3)), expressions.boolean(2)]
    assert_identical(lambda *x: [each(x) for each in drawn], expressions.tensor(device), expressions.tensor(device))
