"""Loads a `model:` entry's model, and runs it through Dynamo as the `farm` backend will."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from farm.canonical import Json
from farm.compiler.graph.trace import GraphRunner, Traced
from farm.runtime.backend.dispatch import Dispatcher
from farm.tuners.user_model import UserModel


def load_model(root: Path, place: str, shape: Json, device: str) -> UserModel:
    """Returns the model on `device`, or raises InputError if it does not run.

    Each input gets dense memory of its own. The keys of stored models were traced from such inputs.
    """
    model = UserModel.load(root, place, shape).to(device)
    model = replace(model, inputs=pytree.tree_map_only(torch.Tensor, torch.clone, model.inputs))
    model.require_working()
    return model


def backend_with(compiler: Callable[[Traced], GraphRunner]) -> Callable[..., Any]:
    """Returns a torch.compile backend that traces each graph as the `farm` backend does, and hands it to `compiler`."""

    def backend(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        dispatcher = Dispatcher(graph, examples, compiler)
        return lambda *args: dispatcher(*args)  # Dynamo wraps plain functions

    return backend
