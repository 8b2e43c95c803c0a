"""Checks a compiled model against what the user's model gives in eager mode."""

from collections.abc import Callable

import torch

from farm.measure.outcomes import UncheckableError, WrongResultError
from farm.measure.outputs import Expected, require_checkable, tolerance
from farm.tuners.user_model import UserModel

_REDUCTION = 1024  # the length of a typical sum in a model
_MARGIN = 3  # times eager mode's own error, since the compiled model has as much again
_LOOSEST = 0.25


class EagerOutputs:
    """Holds the tensors that `UserModel.run` gives in eager mode, and the relative error that each may have."""

    def __init__(self, tensors: list[torch.Tensor], relative: Callable[[torch.Tensor], float]) -> None:
        self.tensors = tensors
        self._expected = [Expected(each, relative(each), f"output {number}") for number, each in enumerate(tensors)]

    @classmethod
    def calibrated(cls, model: UserModel) -> "EagerOutputs":
        """Runs the model, and allows a few times the error that eager mode itself has.

        Rounding errors grow with a model's depth, so no fixed tolerance is tight for every model.
        """
        tensors = model.run(model.module)
        if not tensors:
            raise UncheckableError("uncheckable: the model returns no tensor, and changes none")
        require_checkable(tensors)
        relative = _MARGIN * _eager_error(model, tensors)
        return cls(tensors, lambda _: relative)

    def require(self, actual: list[torch.Tensor]) -> None:
        """Raises WrongResultError unless every tensor is within its tolerance."""
        if len(actual) != len(self._expected):
            raise WrongResultError(f"it returns or changes {len(actual)} tensors, not {len(self._expected)}")
        for expected, tensor in zip(self._expected, actual, strict=True):
            expected.require(tensor)


def _eager_error(model: UserModel, tensors: list[torch.Tensor]) -> float:
    """Estimates the relative error of the model's own `tensors`, by running a copy of it in a wider dtype."""
    floats = [each for each in (*tensors, *model.module.parameters()) if each.is_floating_point()]
    coarsest = min((each.dtype for each in floats), key=lambda dtype: dtype.itemsize, default=torch.float32)
    relative = tolerance(coarsest, _REDUCTION)
    try:
        wide = model.widened(torch.float32 if coarsest.itemsize < 4 else torch.float64)
        pairs = list(zip(tensors, wide.run(wide.module), strict=True))
    except (RuntimeError, TypeError, ValueError):  # the model fixes its own dtypes, or a copy does not fit in memory
        return relative
    relative /= _MARGIN
    pairs = [(eager, exact) for eager, exact in pairs if eager.is_floating_point()]
    while any(Expected(eager, relative).mismatch(exact) for eager, exact in pairs):
        relative *= 1.5
        if _MARGIN * relative > _LOOSEST:
            raise UncheckableError(f"uncheckable: rounding to {coarsest} alone changes the model's output")
    return relative
