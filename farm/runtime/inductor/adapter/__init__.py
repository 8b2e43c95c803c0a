"""Holds the uses of Inductor's private API, with a module for each feature.

No version of PyTorch is refused. A feature's module is imported where it is used, so that it can fail alone.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from importlib import import_module
from typing import Any

Compiler = Callable[..., Any]

_ENTRY = "torch._inductor.compile_fx"
_is_compiling = ContextVar("is_compiling", default=False)


def intercept(handler: Compiler) -> None:
    """Sends each graph that Inductor is given to `handler(graph, inputs, **keywords)` instead."""
    entry: Any = import_module(_ENTRY)
    stock = entry.compile_fx

    def compile_fx(model_: Any, example_inputs_: Any, *arguments: Any, **keywords: Any) -> Any:
        if _is_compiling.get():  # Inductor also calls itself by this name
            return stock(model_, example_inputs_, *arguments, **keywords)
        names = ("inner_compile", "config_patches", "decompositions", "ignore_shape_env", "compile_region_name")
        return handler(model_, example_inputs_, **dict(zip(names, arguments, strict=False)), **keywords)

    entry.compile_fx = compile_fx


def compile_as_usual(graph: Any, inputs: Sequence[Any], **keywords: Any) -> Any:
    """Compiles a graph with Inductor itself, bypassing the handler that `intercept` installed."""
    token = _is_compiling.set(True)
    try:
        return import_module(_ENTRY).compile_fx(graph, inputs, **keywords)
    finally:
        _is_compiling.reset(token)
