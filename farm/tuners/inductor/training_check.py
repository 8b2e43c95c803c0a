"""Checks the outputs and the gradients of a training step.

No tolerance for each element suits gradients. One that is zero in theory, as of a bias before a batch norm, holds only
rounding errors, and a ReLU whose input rounds to the other side of zero changes a whole row. So the model is run again
with its numbers disturbed by about one rounding, and each tensor may be off by a few times what that did to it.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from farm.measure.outcomes import UncheckableError, WrongResultError
from farm.measure.outputs import TF32_EPSILON, require_checkable
from farm.tuners.inductor.model import InductorModel
from farm.tuners.inductor.snapshots import Snapshot
from farm.tuners.inductor.tensors import is_plain, tensors_in
from farm.tuners.inductor.training import differentiated_types

_DISTURBED_RUNS = 3
_LEAST_DISTURBANCE = 2.0**-16  # far above float32's rounding, so that it crosses every edge that rounding may cross
_TYPICAL_MARGIN, _LARGEST_MARGIN = 2, 5
_CHANCE = 8  # the errors of few elements vary more, so the margins grow by this over the root of their number
_ROUNDINGS = 4  # an element may always be off by so many


class _Error(NamedTuple):
    typical: float  # the root of the mean square
    largest: float


class TrainingResults:
    """Holds the right results of a model's run, and how far each may be off.

    They come from `reference`, which is the module itself or a compiled form of it.
    """

    def __init__(self, model: InductorModel, reference: Callable[..., Any]) -> None:
        named = model.named_results(reference)
        self._names, self.tensors = [name for name, _ in named], [tensor for _, tensor in named]
        gradients = [index for index, name in enumerate(self._names) if name.startswith("the gradient")]
        require_checkable(self.tensors[index] for index in gradients)
        self._rounding = _rounding(model)
        runs = [self._errors(_disturbed_run(model, reference, self._rounding, n), 0) for n in range(_DISTURBED_RUNS)]
        sizes = {index: _root_mean_square(self.tensors[index]) for index in gradients}
        floor = torch.finfo(torch.float32).eps * max(sizes.values())  # terms that cancel exactly in eager mode only
        self._allowed = [
            _allowed(errors, self.tensors[index].numel(), floor * (index in sizes))
            for index, errors in enumerate(zip(*runs, strict=True))
        ]
        looseness = statistics.median(self._allowed[index].typical / size for index, size in sizes.items() if size)
        if looseness >= 1 or not all(math.isfinite(each.largest) for each in self._allowed):  # zeros would pass
            raise UncheckableError("uncheckable: rounding alone changes the model's gradients beyond recognition")

    def require(self, actual: list[torch.Tensor]) -> None:
        """Raises WrongResultError unless every tensor is within its tolerance."""
        errors = self._errors(actual, _ROUNDINGS * self._rounding)
        for name, error, allowed in zip(self._names, errors, self._allowed, strict=True):
            if error.typical > allowed.typical or error.largest > allowed.largest:
                raise WrongResultError(
                    f"{name} is off by {error.typical:.3g} typically and {error.largest:.3g} at most, "
                    f"where rounding explains {allowed.typical:.3g} and {allowed.largest:.3g}"
                )

    def _errors(self, actual: list[torch.Tensor], relative: float) -> list[_Error]:
        if [each.shape for each in actual] != [each.shape for each in self.tensors]:
            raise WrongResultError("it returns or changes other tensors than eager mode does")
        return [_error(*pair, relative) for pair in zip(actual, self.tensors, strict=True)]


def _allowed(seen: Sequence[_Error], elements: int, floor: float) -> _Error:
    """Returns the error to allow in a tensor that had these errors in the disturbed runs."""
    chance = _CHANCE / math.sqrt(max(elements, 1))
    return _Error(
        (_TYPICAL_MARGIN + chance) * max(each.typical for each in seen) + floor,
        (_LARGEST_MARGIN + chance) * max(each.largest for each in seen) + floor,
    )


def _error(actual: torch.Tensor, right: torch.Tensor, relative: float) -> _Error:
    """Measures what is left of the differences after `relative` times each element. A misplaced NaN is infinite."""
    if not right.numel():
        return _Error(0, 0)
    if right.is_floating_point() or right.is_complex():
        actual, right = _at_least_single(actual), _at_least_single(right)
        excess = ((actual - right).abs() - relative * right.abs()).clamp(min=0).nan_to_num(math.inf, math.inf)
        excess = excess.masked_fill((actual == right) | (actual.isnan() & right.isnan()), 0)
    else:
        excess = (actual != right).float()
    return _Error(_root_mean_square(excess), float(excess.max()))


def _at_least_single(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor


def _root_mean_square(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.abs(), dtype=torch.float64)) / math.sqrt(max(tensor.numel(), 1))


def _rounding(model: InductorModel) -> float:
    """Returns the relative size of the coarsest rounding in a model, wherever autocast or the model itself casts."""
    with model.repeating():
        steps = set(differentiated_types(tensors_in(model.forward(model.module))))
    dtypes = {dtype for _, dtype in steps} | {each.dtype for each in model.leaves}
    # A cast to eight bits is an edge, like a ReLU's, and not an error that depends on how the code is compiled.
    roundings = [torch.finfo(each).eps for each in dtypes if each.is_floating_point and each.itemsize > 1]
    if model.device == "cuda" and (model.tf32 or any("Convolution" in name for name, _ in steps)):
        roundings.append(TF32_EPSILON)
    return max(_LEAST_DISTURBANCE, *roundings, 0)


def _disturbed_run(model: InductorModel, function: Callable[..., Any], size: float, seed: int) -> list[torch.Tensor]:
    """Runs a model with its weights, inputs and output gradients changed by up to `size` times themselves."""
    holders = (list(model.module.parameters()), model.inputs, model.backward and model.backward.output_gradients)
    tensors = [each for each in dict.fromkeys(tensors_in(holders)) if _may_be_disturbed(each)]
    before, generator = Snapshot.of(tensors), torch.Generator(model.device).manual_seed(seed)
    try:
        with torch.no_grad():
            for tensor in tensors:
                noise = torch.rand(tensor.shape, generator=generator, device=model.device).to(tensor.device) * 2 - 1
                # Whole numbers may be labels or a mask.
                tensor.copy_(tensor.where(tensor == tensor.round(), (tensor * (1 + size * noise)).to(tensor.dtype)))
        return replace(model).run(function)
    finally:
        before.restore()


def _may_be_disturbed(tensor: torch.Tensor) -> bool:
    if not (is_plain(tensor) and tensor.is_floating_point() and tensor.element_size() > 1):
        return False
    is_expanded = any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    # The lowest number of a dtype stands for minus infinity in masks, and must not overflow.
    return not is_expanded and bool((tensor.detach().abs() < torch.finfo(tensor.dtype).max / 2).all())
