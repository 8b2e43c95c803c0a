"""Serves winners to the user's Triton kernels inside torch.compile.

torch.compile reads an autotuner's configs and never calls its `run`, so intercepting launches does not reach it.
Instead, it is handed a copy of the autotuner that has only the winner.
"""

import threading
from functools import wraps
from types import ModuleType, SimpleNamespace
from typing import Any

from farm.runtime.triton.intercept import current_handler
from farm.runtime.triton.launch import Launch

_tracing = threading.local()


def install(module: ModuleType) -> None:
    """Patches `torch._higher_order_ops.triton_kernel_wrap`, which is passed as `module`."""
    original = module.TritonHOPifier.call_triton_kernel

    @wraps(original)
    def call_triton_kernel(self: Any, variable: Any, args: Any, kwargs: Any, tx: Any) -> Any:
        # PyTorch calls this again with the autotuners that it derives from the user's.
        if getattr(_tracing, "inside", False):
            return original(self, variable, args, kwargs, tx)
        _tracing.inside = True
        try:
            return original(self, _pinned_to_winner(variable, args, kwargs), args, kwargs, tx)
        finally:
            _tracing.inside = False

    module.TritonHOPifier.call_triton_kernel = call_triton_kernel


def _pinned_to_winner(variable: Any, args: Any, kwargs: Any) -> Any:
    """Returns Dynamo's variable for the kernel with only the handler's config, or unchanged if it has none."""
    symbols: list[int] = []
    values = {name: _example_value(value, symbols) for name, value in kwargs.items()}
    positional = tuple(_example_value(value, symbols) for value in args)
    launch = Launch(variable.kernel, positional, values | {"grid": None, "warmup": False})
    candidate = current_handler().traced(launch, dynamic=bool(symbols))
    if candidate is None:
        return variable
    pinned = type(variable)(kernel=launch.pinned(launch.config(candidate)), kernel_idx=None, grid=variable.grid)
    pinned.kernel_source = getattr(variable, "kernel_source", None)
    return pinned


def _example_value(value: Any, symbols: list[int]) -> Any:
    """Returns a plain value in place of a traced argument, without adding a guard to the graph.

    A tensor becomes a meta tensor, and a symbolic size becomes its hint, which is also appended to `symbols`.
    """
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
        sizes, strides = ([_example_value(size, symbols) for size in sizes] for sizes in (value.shape, value.stride()))
        with torch.utils._python_dispatch._disable_current_modes():
            return torch.empty_strided(sizes, strides, dtype=value.dtype, device="meta")
    return value
