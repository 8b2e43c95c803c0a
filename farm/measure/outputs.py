"""Checks a kernel's output against the expected one, within a tolerance that follows the dtype."""

import math
from collections.abc import Iterable

import torch

from farm.measure.outcomes import UncheckableError, WrongResultError

TF32_EPSILON = 2.0**-10
SPLIT_FLOAT32_EPSILON = 2.0**-15
_INTEGER_POISON = 0x5A5A5A5A5A5A5A5A


def poison(tensor: torch.Tensor, again: bool = False) -> torch.Tensor:
    """Fills an output with a value that shows which elements a kernel leaves unwritten.

    Any integer or bool may be a right answer, so those need a second run with `again`, which fills in another value.
    """
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.fill_(math.nan)
    if tensor.dtype == torch.bool:
        return tensor.fill_(not again)
    return tensor.fill_((_INTEGER_POISON >> again) & torch.iinfo(tensor.dtype).max)


def tolerance(dtype: torch.dtype, reduction: int, epsilon: float = 0.0) -> float:
    """Returns the relative error to allow in an output of `dtype`, which is 0 for integers.

    It covers a few roundings to `dtype`, or to `epsilon` if that is coarser, and a sum of `reduction` terms.
    """
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    rounding = max(torch.finfo(dtype).eps, epsilon)
    accumulator = min(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)
    roundings = 1 if dtype.itemsize == 1 else 4
    return roundings * rounding + accumulator * (128 + 8 * math.sqrt(reduction))


def require_checkable(expected: Iterable[torch.Tensor]) -> None:
    """Raises UncheckableError if the expected outputs are all zero or not finite, since a wrong kernel could match."""
    tensors = [_widened(tensor) for tensor in expected]
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise UncheckableError("uncheckable: the expected output is not finite")
    if not any(tensor.any() for tensor in tensors):
        raise UncheckableError("uncheckable: the expected output is all zero")


class Expected:
    """Holds a copy of the right output, and how far each element may lie from it. Integers must be equal.

    An element may be off by `relative` times the sum of its own magnitude and the typical one around it.
    """

    def __init__(self, value: torch.Tensor, relative: float, name: str = "the output") -> None:
        self._value, self._name = _widened(value).clone(), name
        self._allowed: torch.Tensor | None = None
        if relative and self._value.is_floating_point():
            magnitude = self._value.abs().nan_to_num(0, 0, 0)
            info = torch.finfo(value.dtype)
            self._allowed = relative * (magnitude + _typical(magnitude)) + info.tiny * info.eps

    def matches(self, actual: torch.Tensor) -> torch.Tensor:
        """Says which elements are right. `actual` has the stored value's shape, dtype and device."""
        right = (actual == self._value) | (actual.isnan() & self._value.isnan())
        return right if self._allowed is None else right | ((actual - self._value).abs() <= self._allowed)

    def mismatch(self, actual: torch.Tensor) -> str | None:
        """Returns a message that says how `actual` is wrong, or None if it is right."""
        actual = _widened(actual).to(self._value.device)
        if actual.shape != self._value.shape:
            return f"{self._name} has shape {list(actual.shape)}, not {list(self._value.shape)}"
        if torch.equal(actual, self._value):  # as most are, and it takes one pass
            return None
        right = self.matches(actual)
        if right.all():
            return None
        first = tuple(int(index) for index in torch.unravel_index(right.flatten().byte().argmin(), right.shape))
        return (
            f"{self._name} is wrong in {int((~right).sum())} of {right.numel()} elements; "
            f"at {list(first)} it is {actual[first].item():.6g}, not {self._value[first].item():.6g}"
        )

    def shares_of_tolerance(self, actual: torch.Tensor) -> torch.Tensor:
        """Returns the part of its tolerance that each element of a right float output uses."""
        error = (_widened(actual).to(self._value.device) - self._value).abs()
        return error if self._allowed is None else (error / self._allowed).nan_to_num(0, 0, 0)

    def require(self, actual: torch.Tensor) -> None:
        """Raises WrongResultError unless `actual` is right."""
        if problem := self.mismatch(actual):
            raise WrongResultError(problem)


def warm_up_checks(device: str) -> None:
    """Runs a small check, so that the first real one is not slow: CUDA loads each torch kernel at its first use."""
    matrix = torch.randn(64, 64, device=device)
    product = (matrix @ matrix).half()
    require_checkable([product])
    Expected(product, tolerance(product.dtype, len(matrix))).matches(product.float()).all()


def _typical(magnitude: torch.Tensor) -> torch.Tensor:
    """Returns a typical magnitude for each element, from the whole tensor and from each long axis through it.

    A sum that cancels is only as exact as its terms, so a small element needs the tolerance of its neighbours.
    These are medians, so that a mask value such as -1e30 loosens nothing.
    """
    nonzero = magnitude.where(magnitude > 0, math.nan)
    typical = nonzero.nanmedian().nan_to_num(0)
    for axis in range(magnitude.dim()):
        if magnitude.shape[axis] >= 8:
            typical = torch.maximum(typical, nonzero.nanmedian(axis, keepdim=True).values.nan_to_num(0))
    return 2 * typical


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """Returns complex numbers as pairs of reals, and floats narrower than float32 as float32."""
    tensor = tensor.detach()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor
