"""Tests that output checks allow for rounding and catch real errors."""

import math

import pytest
import torch

from farm.measure.outcomes import UncheckableError, WrongResultError
from farm.measure.outputs import Expected, poison, require_checkable, tolerance

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def operands(dtype, k=768):
    generator = torch.Generator().manual_seed(0)
    return (torch.randn(shape, generator=generator).to(dtype).double() for shape in ((32, k), (k, 48)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_another_order_of_summing_passes_and_one_missing_term_does_not(dtype):
    a, b = operands(dtype)
    expected = Expected((a @ b).to(dtype), tolerance(dtype, 768))
    expected.require(sum(a[:, k, None].float() * b[None, k].float() for k in range(768)).to(dtype))
    with pytest.raises(WrongResultError, match="is wrong in"):
        expected.require((a[:, 1:] @ b[1:]).to(dtype))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8, torch.int64, torch.bool])
def test_one_unwritten_element_shows_in_one_of_two_runs(dtype):
    for right in (poison(torch.empty(9, dtype=dtype), again).nan_to_num(1) for again in (False, True)):
        outputs = [poison(torch.empty_like(right), again) for again in (False, True)]
        for output in outputs:
            output[:8] = right[:8]
        problems = [Expected(right, tolerance(dtype, 1)).mismatch(output) for output in outputs]
        assert any(problem and "at [8]" in problem for problem in problems)


def test_a_mask_value_does_not_loosen_the_check():
    right = torch.linspace(1, 2, 64).reshape(8, 8)
    right[:, :2] = -1e30
    assert Expected(right, tolerance(torch.float32, 1)).mismatch(right + 0.01)


@pytest.mark.parametrize("values", [[0.0, 0.0], [1.0, math.inf], [math.nan, 1.0]])
def test_an_answer_that_proves_nothing_is_uncheckable(values):
    with pytest.raises(UncheckableError):
        require_checkable([torch.tensor(values)])
