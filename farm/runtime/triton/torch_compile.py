"""Winners for the user's kernels inside torch.compile, which reads an autotuner's configs and never runs it."""

import threading
from functools import wraps
from types import ModuleType, SimpleNamespace
from typing import Any

from farm.runtime.triton.intercept import current_handler
from farm.runtime.triton.launch import Launch

_tracing = threading.local()


def install(module: ModuleType) -> None:
    stock = module.TritonHOPifier.call_triton_kernel

    @wraps(stock)
    def call_triton_kernel(self: Any, variable: Any, args: Any, kwargs: Any, tx: Any) -> Any:
        # It calls itself again with the autotuners that it derives from the user's.
        if getattr(_tracing, "inside", False):
            return stock(self, variable, args, kwargs, tx)
        _tracing.inside = True
        try:
            return stock(self, _narrowed(variable, args, kwargs), args, kwargs, tx)
        finally:
            _tracing.inside = False

    module.TritonHOPifier.call_triton_kernel = call_triton_kernel


def _narrowed(variable: Any, args: Any, kwargs: Any) -> Any:
    symbols: list[int] = []
    values = {name: _example(value, symbols) for name, value in kwargs.items()}
    positional = tuple(_example(value, symbols) for value in args)
    launch = Launch(variable.kernel, positional, values | {"grid": None, "warmup": False})
    candidate = current_handler().traced(launch, dynamic=bool(symbols))
    if candidate is None:
        return variable
    narrowed = type(variable)(kernel=launch.pinned(launch.config(candidate)), kernel_idx=None, grid=variable.grid)
    narrowed.kernel_source = getattr(variable, "kernel_source", None)
    return narrowed


def _example(value: Any, symbols: list[int]) -> Any:
    """A plain stand-in for a traced argument. Looking at it adds no guard to the graph."""
    import torch
    from torch._dynamo.variables import VariableTracker

    if isinstance(value, VariableTracker):
        value = value.realize()
        if value.is_python_constant():
            return value.as_python_constant()
        if not hasattr(value, "proxy"):
            return SimpleNamespace()
        value = value.proxy.node.meta["example_value"]
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        symbols.append(value.node.hint)
        return value.node.hint or 0
    if isinstance(value, torch.Tensor):
        sizes, strides = ([_example(size, symbols) for size in sizes] for sizes in (value.shape, value.stride()))
        with torch.utils._python_dispatch._disable_current_modes():
            return torch.empty_strided(sizes, strides, dtype=value.dtype, device="meta")
    return value
