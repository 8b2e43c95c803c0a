"""Holds the ATen rules for operators that make a tensor of run-time sizes. With fixed sizes, those run ahead of time.

`aten_rules.py` says what a rule is.
"""

from dataclasses import replace
from typing import Any

import torch

from farm.compiler.graph.aten_rules import RULES, AtenCall, BetterInPyTorchError, rule
from farm.compiler.graph.nodes import View

# For each operator that fills a tensor with one number: the number, or which positional argument it is.
_CONSTANT_FILLS = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
}
_GIVEN_FILLS = {"full": 1, "full_like": 1, "new_full": 2, "fill": 1, "scalar_tensor": 0}
# These take a size as their second operand, where that can be a number.
_WITH_NUMBER = ("add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge")
_EXACT_DTYPES = (torch.int32, torch.int64, torch.float32, torch.float64)

TAKE_SIZES = frozenset((*_CONSTANT_FILLS, *_GIVEN_FILLS, "arange"))


@rule(*_CONSTANT_FILLS, "full", "full_like", "new_full", "fill.Scalar", "scalar_tensor")
def _fill(call: AtenCall, *args: Any) -> View:
    """Broadcasts one element, which takes no memory of the tensor's size."""
    value = args[_GIVEN_FILLS[call.name]] if call.name in _GIVEN_FILLS else _CONSTANT_FILLS[call.name]
    if not isinstance(value, int | float):
        raise BetterInPyTorchError
    return call.build.in_pytorch(_filled, [value, call.dtype, call.place], (), call.dtype).expand(call.shape)


def _filled(value: float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.full((), value, dtype=dtype, device=device)


@rule("arange")
def _arange(call: AtenCall, *args: Any) -> View:
    """Counts in integers. The arguments are the end, or the start, the end and perhaps the step, and then options."""
    numbers = args[:-4]
    start, step = numbers[0] if len(numbers) > 1 else 0, numbers[2] if len(numbers) > 2 else 1
    if call.dtype not in _EXACT_DTYPES or any(isinstance(number, float) for number in numbers):
        raise BetterInPyTorchError
    return call.build.cast(_counted(call, start, step, call.shape), call.dtype)


@rule("true_divide")
def _true_divide(call: AtenCall, a: View, b: View | float) -> View:
    """Divides. PyTorch writes this name where it computes a float from run-time sizes in tensors."""
    quotient: View = RULES["div"](replace(call, name="div"), a, b)
    return quotient


def with_size_as_tensor(call: AtenCall, args: list[Any]) -> list[Any]:
    """Returns the arguments of arithmetic on a tensor and a size, with a tensor in place of the size.

    Raises BetterInPyTorchError for any other use of a size as a number.
    """
    if call.name not in _WITH_NUMBER or getattr(args[0], "dtype", None) not in _EXACT_DTYPES:
        raise BetterInPyTorchError
    if isinstance(args[1], View) or not all(x in (1, None) for x in args[2:]):
        raise BetterInPyTorchError
    return [args[0], _counted(call, args[1], 0, ()), *args[2:]]


def _counted(call: AtenCall, start: int, step: int, shape: tuple[int, ...]) -> View:
    return call.build.in_tvm("pointwise", "arange", [start, step, shape, str(call.place)], shape, torch.int64)
