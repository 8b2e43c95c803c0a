"""Loads the model that a `model:` or `inductor:` entry names, and checks a compiled form of it against eager mode."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from farm.canonical import Json
from farm.errors import InputError
from farm.measure.outcomes import WrongResultError
from farm.measure.outputs import Expected
from farm.tuners.captured_model import CapturedModule, load_captured
from farm.tuners.sources import is_captured_graph, load_object


class _ByKeyword(torch.nn.Module):
    """Wraps a module that takes keywords, so that it takes one dict of them."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module, self.training = module, module.training

    def forward(self, inputs: dict[str, Any]) -> Any:
        return self.module(**inputs)


@dataclass(frozen=True)
class UserModel:
    """Holds a user's module with its example inputs."""

    module: torch.nn.Module
    inputs: tuple[Any, ...]

    @staticmethod
    def load(root: Path, place: str, shape: Json, mode: Mapping[str, Any] | None = None) -> "UserModel":
        """Calls the user's function `place` with `shape`, and raises InputError if it gives no model.

        It seeds torch first, so that every process gets the same weights and inputs. The module is put in eval mode,
        or in train mode if `mode` has "training". If it is in that already, the parts that the user froze stay so.
        """
        function = partial(load_captured, root / place) if is_captured_graph(place) else load_object(root, place)
        torch.manual_seed(0)
        try:
            made = function(**shape)
        except Exception as error:
            raise InputError(f"{place} failed: {type(error).__name__}: {error}") from error
        is_pair = isinstance(made, tuple | list) and len(made) == 2
        if not (is_pair and isinstance(made[0], torch.nn.Module) and isinstance(made[1], tuple | list | Mapping)):
            raise InputError(f"{place} should return (a torch.nn.Module, a tuple or a dict of example inputs)")
        if not (mode or {}).get("training"):
            made[0].eval()
        elif not made[0].training:
            made[0].train()
        module, inputs = (_ByKeyword(made[0]), [dict(made[1])]) if isinstance(made[1], Mapping) else made
        return UserModel(module, tuple(inputs))

    def compiled(self, backend: Callable[..., Any]) -> Callable[..., Any]:
        return compile_module(self.module, backend, dynamic=False)


def compile_module(module: torch.nn.Module, backend: Callable[..., Any], **keywords: Any) -> Callable[..., Any]:
    """Returns what `torch.compile` does. For a captured graph, the backend is given that very graph."""
    if isinstance(module, CapturedModule):
        return module.compiled(backend, **keywords)
    return torch.compile(module, backend=backend, **keywords)


class EagerOutputs:
    """Holds the tensors that a model gives in eager mode, and the relative error that each may have."""

    def __init__(self, tensors: list[torch.Tensor], relative: Callable[[torch.Tensor], float]) -> None:
        self.tensors = tensors
        self._expected = [Expected(each, relative(each), f"output {number}") for number, each in enumerate(tensors)]

    def require(self, actual: list[torch.Tensor]) -> None:
        """Raises WrongResultError unless every tensor is within its tolerance."""
        if len(actual) != len(self._expected):
            raise WrongResultError(f"it returns or changes {len(actual)} tensors, not {len(self._expected)}")
        for expected, tensor in zip(self._expected, actual, strict=True):
            expected.require(tensor)
