"""The user's model: made by a function of the shape, and run through Dynamo as `torch.compile` will run it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from farm.canonical import Json
from farm.compiler.graph.trace import GraphRunner, Traced
from farm.errors import InputError
from farm.runtime.backend.dispatch import Dispatcher
from farm.tuners.sources import load_object


@dataclass(frozen=True)
class Example:
    module: Callable[..., Any]
    inputs: tuple[Any, ...]

    def run(self, form: Callable[..., Any] | None = None) -> Any:
        with torch.no_grad():
            return (self.module if form is None else form)(*self.inputs)

    def outputs(self, form: Callable[..., Any] | None = None) -> list[torch.Tensor]:
        """For copies of the inputs, which a model may change."""
        inputs = pytree.tree_map_only(torch.Tensor, torch.clone, self.inputs)
        return tensors_in(Example(self.module, inputs).run(form))

    def compiled(self, compiler: Callable[[Traced], GraphRunner], whole: bool = False) -> Callable[..., Any]:
        def backend(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
            dispatcher = Dispatcher(graph, examples, compiler)
            return lambda *args: dispatcher(*args)

        return torch.compile(self.module, backend=backend, dynamic=False, fullgraph=whole)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def load_example(root: Path, place: str, shape: Json, device: str) -> Example:
    function = load_object(root, place)
    torch.manual_seed(0)
    try:
        made = function(**shape)
    except Exception as error:
        raise InputError(f"{place} failed: {type(error).__name__}: {error}") from error
    if not (isinstance(made, tuple | list) and len(made) == 2 and isinstance(made[0], torch.nn.Module)):
        raise InputError(f"{place} should return (torch.nn.Module, example inputs as a tuple)")
    if not isinstance(made[1], tuple | list):
        raise InputError(f"{place} should return its example inputs as a tuple, not a {type(made[1]).__name__}")
    inputs = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tuple(made[1]))
    example = Example(made[0].to(device).eval(), inputs)
    try:
        example.outputs()
    except Exception as error:
        raise InputError(f"the model of {place} fails on its inputs: {type(error).__name__}: {error}") from error
    return example
