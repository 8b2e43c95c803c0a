"""The user's model, and what it returns in eager mode."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from farm.canonical import Json
from farm.errors import InputError
from farm.measure.outcomes import UncheckableError, WrongResultError
from farm.measure.outputs import Expected, require_checkable, tolerance
from farm.measure.tensors import map_tensors, moved, tensors_in
from farm.tuners.inductor.gemm_bench import use_tf32
from farm.tuners.sources import load_object

_REDUCTION = 1024
_MARGIN = 3  # times eager mode's own error: the compiled model has as much again
_LOOSEST = 0.25


class _ByKeyword(torch.nn.Module):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, inputs: dict[str, Any]) -> Any:
        return self.module(**inputs)


@dataclass
class Model:
    module: torch.nn.Module
    inputs: tuple[Any, ...]
    tf32: bool  # as the user's function left it

    @classmethod
    def load(cls, root: Path, spec: Json) -> "Model":
        """With the same weights and inputs in every process."""
        place, function = spec["inductor"], load_object(root, spec["inductor"])
        use_tf32(False)
        torch.manual_seed(0)
        try:
            made = function(**spec["shape"])
        except Exception as error:
            raise InputError(f"{place} failed: {type(error).__name__}: {error}") from error
        is_pair = isinstance(made, tuple | list) and len(made) == 2
        if not (is_pair and isinstance(made[0], torch.nn.Module) and isinstance(made[1], tuple | list | Mapping)):
            raise InputError(f"{place} should return (a torch.nn.Module, a tuple or a dict of example inputs)")
        module, inputs = (_ByKeyword(made[0]), [dict(made[1])]) if isinstance(made[1], Mapping) else made
        return cls(module.eval(), tuple(inputs), torch.backends.cuda.matmul.fp32_precision == "tf32")

    def to(self, device: str, weights: bool = True) -> "Model":
        module = self.module.to(device) if weights or device == "cpu" else self.module.to_empty(device=device)
        return Model(module, moved(self.inputs, device), self.tf32)

    def compiled(self, backend: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(self.module, backend=backend, dynamic=False)

    def copy_of_inputs(self) -> tuple[Any, ...]:
        """With their strides, which are part of the graph's key."""
        return copy.deepcopy(self.inputs)

    @contextmanager
    def inferring(self) -> Iterator[None]:
        """Puts back any buffers that the model changes."""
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
        """The tensors that it returns, then the inputs and buffers that it changes, such as a decoder's cache."""
        inputs = self.copy_of_inputs()
        with self.inferring():
            before = [tensor.clone() for tensor in self._state(inputs)]
            returned = tensors_in(function(*inputs))
            pairs = zip_longest(self._state(inputs), before)
            changed = [now for now, then in pairs if now is not None and (then is None or not _is_same(now, then))]
            return [tensor.clone() for tensor in (*returned, *changed)]

    def widened(self, dtype: torch.dtype) -> "Model":
        inputs = map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, self.inputs)
        return Model(copy.deepcopy(self.module).to(dtype), inputs, False)

    def _state(self, inputs: tuple[Any, ...]) -> list[torch.Tensor]:
        return [*self.module.buffers(), *tensors_in(inputs)]


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    one, other = one.to_dense(), other.to_dense()
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())


class EagerOutputs:
    """Rounding errors grow with a model's depth, so the tolerance follows eager mode's own, against a wider type."""

    def __init__(self, model: Model) -> None:
        self.tensors = model.run(model.module)
        if not self.tensors:
            raise UncheckableError("uncheckable: the model returns no tensor, and changes none")
        require_checkable(self.tensors)
        floats = [each for each in (*self.tensors, *model.module.parameters()) if each.is_floating_point()]
        coarsest = min((each.dtype for each in floats), key=lambda dtype: dtype.itemsize, default=torch.float32)
        relative = tolerance(coarsest, _REDUCTION)
        try:
            wide = model.widened(torch.float32 if coarsest.itemsize < 4 else torch.float64)
            pairs = list(zip(self.tensors, wide.run(wide.module), strict=True))
        except (RuntimeError, TypeError, ValueError):  # it fixes its own types, or a copy does not fit
            pairs = []
        else:
            relative /= _MARGIN
        pairs = [(eager, exact) for eager, exact in pairs if eager.is_floating_point()]
        while any(Expected(eager, relative).mismatch(exact) for eager, exact in pairs):
            relative *= 1.5
            if _MARGIN * relative > _LOOSEST:
                raise UncheckableError(f"uncheckable: rounding to {coarsest} alone changes the model's output")
        self._expected = [Expected(each, _MARGIN * relative, f"output {n}") for n, each in enumerate(self.tensors)]

    def require(self, actual: list[torch.Tensor]) -> None:
        if len(actual) != len(self._expected):
            raise WrongResultError(f"it returns or changes {len(actual)} tensors, not {len(self._expected)}")
        for expected, tensor in zip(self._expected, actual, strict=True):
            expected.require(tensor)
