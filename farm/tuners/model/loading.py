"""Loads a `model:` entry's model, and runs it through Dynamo as the `farm` backend will."""

import copy
from collections.abc import Callable, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from farm.canonical import Json
from farm.compiler.graph.trace import GraphRunner, Traced
from farm.errors import InputError
from farm.runtime.backend.dispatch import Dispatcher
from farm.tuners.inductor.precision import as_in_a_new_process, current_setting, restore
from farm.tuners.inductor.tensors import map_tensors, tensors_in
from farm.tuners.user_model import UserModel


@dataclass(frozen=True)
class _ModelAtPrecision(UserModel):
    """Holds the precision of float32 products that the user's code set, which another task may have changed since."""

    precision: tuple[bool, bool]


def use_precision_of(model: UserModel) -> None:
    if isinstance(model, _ModelAtPrecision):
        restore(model.precision)


def load_model(root: Path, place: str, shape: Json, device: str) -> UserModel:
    """Returns the model on `device`, or raises InputError if it does not run.

    It runs the model once and keeps the effects, so that whatever a model sets up in its first call is not traced.
    """
    with as_in_a_new_process(root, place):
        model = UserModel.load(root, place, shape)
    inputs = map_inputs(lambda tensor: tensor.to(device), model)
    model = _ModelAtPrecision(model.module.to(device), inputs, current_setting())
    try:
        outputs_of(model, model.module)
    except Exception as error:
        raise InputError(f"the model of {place} fails on its inputs: {type(error).__name__}: {error}") from error
    return model


def outputs_of(model: UserModel, function: Callable[..., Any]) -> list[torch.Tensor]:
    """Calls the module, or a compiled form of it, on copies of the input tensors, which a model may change.

    Every call draws the same random numbers, so that a model which samples can be checked.
    """
    torch.manual_seed(0)
    inputs = map_inputs(torch.clone, model)
    use_precision_of(model)
    with torch.no_grad():
        return tensor_leaves(function(*inputs))


def map_inputs(change: Callable[[torch.Tensor], torch.Tensor], model: UserModel) -> tuple[Any, ...]:
    """Returns the inputs with each tensor changed. Objects that hold tensors, like a decoder's cache, are copied."""

    def changed(leaf: Any) -> Any:
        if isinstance(leaf, Sized) and not isinstance(leaf, torch.Tensor | torch.nn.Module):  # it may be empty so far
            return copy.deepcopy(leaf, {id(tensor): change(tensor) for tensor in tensors_in(leaf)})
        return map_tensors(change, leaf)

    return tuple(pytree.tree_map(changed, model.inputs))


def tensor_leaves(value: Any) -> list[torch.Tensor]:
    """Lists the tensors among a value's pytree leaves. Dynamo can trace this, which `farm build` needs."""
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def backend_with(compiler: Callable[[Traced], GraphRunner]) -> Callable[..., Any]:
    """Returns a torch.compile backend that traces each graph as the `farm` backend does, and hands it to `compiler`."""

    def backend(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        dispatcher = Dispatcher(graph, examples, compiler)
        return lambda *args: dispatcher(*args)  # Dynamo wraps plain functions

    return backend
