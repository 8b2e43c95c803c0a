"""Runs an `inductor:` entry's model so that every run starts from the same state, and finds its expected outputs."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from farm.canonical import Json
from farm.errors import InputError
from farm.measure.outcomes import UncheckableError
from farm.measure.outputs import Expected, require_checkable, tolerance
from farm.tuners.inductor.tensors import map_tensors, moved, tensors_in
from farm.tuners.sources import load_object
from farm.tuners.user_model import EagerOutputs, UserModel

_REDUCTION = 1024  # the length of a typical sum in a model
_MARGIN = 3  # times eager mode's own error, since the compiled model has as much again
_LOOSEST = 0.25


def use_tf32(allowed: bool) -> None:
    """Switches TF32 products on or off. One child process serves many tasks, so each sets this before every use."""
    torch.set_float32_matmul_precision("high" if allowed else "highest")


@dataclass(frozen=True)
class InductorModel(UserModel):
    """Runs a user's model on copies of its inputs, with its buffers restored afterwards and its own TF32 setting."""

    tf32: bool  # whether the user's function switched TF32 products on

    @staticmethod
    def load(root: Path, place: str, shape: Json) -> "InductorModel":
        load_object(root, place)  # first, since a file's own TF32 setting would apply only in the first task to load it
        use_tf32(False)
        model = UserModel.load(root, place, shape)
        return InductorModel(model.module, model.inputs, torch.backends.cuda.matmul.fp32_precision == "tf32")

    def to(self, device: str, weights: bool = True) -> "InductorModel":
        """Moves the model to a device. Without `weights`, a GPU gets uninitialised ones, which is enough to compile."""
        module = self.module.to(device) if weights or device == "cpu" else self.module.to_empty(device=device)
        return InductorModel(module, moved(self.inputs, device), self.tf32)

    def require_working(self) -> None:
        """Raises InputError if the model fails on its example inputs in eager mode."""
        try:
            self.run(self.module)
        except Exception as error:
            raise InputError(f"the model fails on its example inputs: {type(error).__name__}: {error}") from error

    def copy_of_inputs(self) -> tuple[Any, ...]:
        """Copies the inputs, which a model may change. It keeps their strides, which are part of a graph's key."""
        return copy.deepcopy(self.inputs)

    @contextmanager
    def inferring(self) -> Iterator[None]:
        """Switches gradients off and TF32 to the model's setting, and afterwards restores the model's buffers."""
        buffers = [
            (layer, name, buffer, buffer.clone())
            for layer in self.module.modules()
            for name, buffer in layer.named_buffers(recurse=False)
        ]
        use_tf32(self.tf32)
        with torch.no_grad():
            try:
                yield
            finally:
                for layer, name, buffer, before in buffers:
                    if not _is_same(buffer, before):  # an expanded one cannot be written to
                        buffer.copy_(before)
                    setattr(layer, name, buffer)

    def run(self, function: Callable[..., Any]) -> list[torch.Tensor]:
        """Calls `function`, which is the module or a compiled form of it, on a copy of the inputs.

        Returns the tensors of its result, and then the inputs and buffers that it changed, such as a decoder's cache.
        """
        inputs = self.copy_of_inputs()
        with self.inferring():
            before = [tensor.clone() for tensor in self._state(inputs)]
            returned = tensors_in(function(*inputs))
            pairs = zip_longest(self._state(inputs), before)
            changed = [now for now, then in pairs if now is not None and (then is None or not _is_same(now, then))]
            return [tensor.clone() for tensor in (*returned, *changed)]

    def widened(self, dtype: torch.dtype) -> "InductorModel":
        """Returns a copy whose weights and floating-point inputs have another dtype."""
        inputs = map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, self.inputs)
        return InductorModel(copy.deepcopy(self.module).to(dtype), inputs, False)

    def _state(self, inputs: tuple[Any, ...]) -> list[torch.Tensor]:
        return [*self.module.buffers(), *tensors_in(inputs)]


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Compares two tensors exactly, and takes NaN as equal to NaN."""
    one, other = one.to_dense(), other.to_dense()
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())


def calibrated_outputs(model: InductorModel) -> EagerOutputs:
    """Runs the model in eager mode, and allows a compiled one a few times the error that eager mode itself has.

    Rounding errors grow with a model's depth, so no fixed tolerance is tight for every model.
    """
    tensors = model.run(model.module)
    if not tensors:
        raise UncheckableError("uncheckable: the model returns no tensor, and changes none")
    require_checkable(tensors)
    relative = _MARGIN * _eager_error(model, tensors)
    return EagerOutputs(tensors, lambda _: relative)


def _eager_error(model: InductorModel, tensors: list[torch.Tensor]) -> float:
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
