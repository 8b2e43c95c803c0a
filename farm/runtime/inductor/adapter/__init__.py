"""Every use of Inductor's and Dynamo's private API. Importing it under an unsupported PyTorch raises InputError."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from importlib import import_module
from typing import Any

import torch

from farm.errors import InputError

SUPPORTED = ("2.11", "2.12", "2.13")

if ".".join(torch.__version__.split(".")[:2]) not in SUPPORTED:
    raise InputError(f"farm supports Inductor in PyTorch {SUPPORTED[0]} to {SUPPORTED[-1]}, not {torch.__version__}")

Compiler = Callable[..., Any]

_ENTRY = "torch._inductor.compile_fx"
_WORKER_OPTIONS = {"compile_threads", "worker_start_method", "quiesce_async_compile_pool"}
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


def start_compilers_with_tracing() -> None:
    """Inductor starts its workers only once a graph is traced, and compiles one kernel at a time until they are up."""
    entry: Any = import_module(_ENTRY)
    stock, named = entry.get_patched_config_dict, set[str]()

    def start(_: object) -> None:
        if torch.cuda.is_initialized() and not named & _WORKER_OPTIONS:  # those apply only after tracing
            import_module("torch._inductor.async_compile").maybe_warm_pool()

    def get_patched_config_dict(config_patches: Any = None) -> Any:
        """Each torch.compile for Inductor calls this with its options. A reset may have dropped the callback."""
        named.update(config_patches or ())
        if start not in torch._dynamo.callback_handler.start_callbacks:
            torch._dynamo.on_compile_start(start)
        return stock(config_patches)

    entry.get_patched_config_dict = get_patched_config_dict


def compile_as_usual(graph: Any, inputs: Sequence[Any], **keywords: Any) -> Any:
    token = _is_compiling.set(True)
    try:
        return import_module(_ENTRY).compile_fx(graph, inputs, **keywords)
    finally:
        _is_compiling.reset(token)
