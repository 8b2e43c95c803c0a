"""Loads and runs the model that a `model:` or `inductor:` entry names."""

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
from farm.measure.tensors import map_tensors, moved, tensors_in
from farm.tuners.sources import load_object


def use_tf32(allowed: bool) -> None:
    """Switches TF32 products on or off. One child process serves many tasks, so each sets this before every use."""
    torch.set_float32_matmul_precision("high" if allowed else "highest")


class _ByKeyword(torch.nn.Module):
    """Wraps a module that takes keywords, so that it takes one dict of them."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, inputs: dict[str, Any]) -> Any:
        return self.module(**inputs)


@dataclass
class UserModel:
    """Holds a user's module, in eval mode, with its example inputs."""

    module: torch.nn.Module
    inputs: tuple[Any, ...]
    tf32: bool  # whether the user's function switched TF32 products on

    @classmethod
    def load(cls, root: Path, place: str, shape: Json) -> "UserModel":
        """Calls the user's function `place` with `shape`, and raises InputError if it gives no model.

        It seeds torch first, so that every process gets the same weights and inputs.
        """
        function = load_object(root, place)
        use_tf32(False)
        torch.manual_seed(0)
        try:
            made = function(**shape)
        except Exception as error:
            raise InputError(f"{place} failed: {type(error).__name__}: {error}") from error
        is_pair = isinstance(made, tuple | list) and len(made) == 2
        if not (is_pair and isinstance(made[0], torch.nn.Module) and isinstance(made[1], tuple | list | Mapping)):
            raise InputError(f"{place} should return (a torch.nn.Module, a tuple or a dict of example inputs)")
        module, inputs = (_ByKeyword(made[0]), [dict(made[1])]) if isinstance(made[1], Mapping) else made
        return cls(module.eval(), tuple(inputs), torch.backends.cuda.matmul.fp32_precision == "tf32")

    def to(self, device: str, weights: bool = True) -> "UserModel":
        """Moves the model to a device. Without `weights`, a GPU gets uninitialised ones, which is enough to compile."""
        module = self.module.to(device) if weights or device == "cpu" else self.module.to_empty(device=device)
        return UserModel(module, moved(self.inputs, device), self.tf32)

    def require_working(self) -> None:
        """Raises InputError if the model fails on its example inputs in eager mode."""
        try:
            self.run(self.module)
        except Exception as error:
            raise InputError(f"the model fails on its example inputs: {type(error).__name__}: {error}") from error

    def compiled(self, backend: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(self.module, backend=backend, dynamic=False)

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

    def widened(self, dtype: torch.dtype) -> "UserModel":
        """Returns a copy whose weights and floating-point inputs have another dtype."""
        inputs = map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, self.inputs)
        return UserModel(copy.deepcopy(self.module).to(dtype), inputs, False)

    def _state(self, inputs: tuple[Any, ...]) -> list[torch.Tensor]:
        return [*self.module.buffers(), *tensors_in(inputs)]


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Compares two tensors exactly, and takes NaN as equal to NaN."""
    one, other = one.to_dense(), other.to_dense()
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())
