"""Serves winners to the user's Triton kernels inside torch.compile.

torch.compile reads an autotuner's configs and never calls its `run`, so intercepting launches does not reach it.
Instead, it is handed a copy of the autotuner that has only the winner.
"""

import sys
import threading
import warnings
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

from farm.errors import FallbackWarning, FarmError
from farm.records.types import Candidate
from farm.runtime.activation import CACHE_MODULE, TRACER_MODULE
from farm.runtime.triton.intercept import Keywords, current_handler
from farm.runtime.triton.launch import Launch, flatten


class _Tracing(threading.local):
    """Holds the state of the launch that this thread is tracing."""

    inside = False
    after_pruning: Candidate | None = None  # a listed config to pin, if the kernel's traced pruning keeps it


_tracing = _Tracing()


def patch_tracer(module: ModuleType) -> None:
    """Patches TRACER_MODULE, through which Dynamo and `wrap_triton` both put a launch in a graph."""
    original = module.TritonHOPifier.call_triton_kernel

    @wraps(original)
    def call_triton_kernel(tracer: Any, variable: Any, *call: Any, **more: Any) -> Any:
        # PyTorch calls this again with the autotuners that it derives from the user's.
        if _tracing.inside:
            return original(tracer, _or_unchanged(_pinned_after_pruning, variable), *call, **more)
        _tracing.inside, _tracing.after_pruning = True, None
        try:
            return original(tracer, _or_unchanged(_pinned_to_winner, variable, tracer, *call), *call, **more)
        finally:
            _tracing.inside = False

    module.TritonHOPifier.call_triton_kernel = call_triton_kernel


def patch_cache_key(module: ModuleType) -> None:
    """Patches CACHE_MODULE, so that AOTAutograd's key covers the winners.

    The launches of a `triton_op` are traced only after that cache has missed, so its key cannot show their configs.
    Inductor's key does show them, as does AOTAutograd's for a launch that Dynamo has traced.
    """
    details = module.AOTAutogradCacheDetails
    original = details.__init__

    @wraps(original)
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if choices := current_handler().choices_digest:
            self.farm_choices = choices  # the key is a hash of all attributes

    details.__init__, details.has_farm_choices = initialise, True


def has_traced() -> bool:
    """Tells whether compiled code in this process may launch a Triton kernel."""
    table = getattr(sys.modules.get(TRACER_MODULE), "kernel_side_table", None)
    return table is not None and bool(getattr(table, "id_to_kernel", True))


def _or_unchanged(change: Callable[..., Any], variable: Any, *rest: Any) -> Any:
    """Returns the changed variable. If PyTorch's classes are not as expected, it warns and returns the original."""
    try:
        return change(variable, *rest)
    except (FarmError, Warning):
        raise
    except Exception as error:
        why = f"{type(error).__name__}: {error}"
        warnings.warn(f"farm: torch.compile gets no winner for a Triton kernel: {why}", FallbackWarning, stacklevel=1)
        return variable


def _pinned_to_winner(variable: Any, tracer: Any, args: Any, kwargs: Any, tx: Any) -> Any:
    """Returns PyTorch's variable for the kernel with only the handler's config, or unchanged if it has none."""
    from torch.utils._python_dispatch import _disable_current_modes

    examples = _Examples()
    positional = tuple(map(examples.of, args))
    values = {name: examples.of(value) for name, value in kwargs.items()}
    traced = dict(zip(variable.kernel.arg_names, args, strict=False)) | kwargs

    def grid(meta: Keywords) -> list[Any]:
        """Evaluates the traced grid, which only PyTorch can call."""
        sizes = variable.grid
        if tracer.is_callable(sizes):
            sizes = tracer.call_grid(sizes, {name: traced.get(name, value) for name, value in meta.items()}, tx)
        return [size if type(size) is int else None for size in tracer.check_grid(sizes)]

    launch = Launch(variable.kernel, positional, values | {"grid": grid, "warmup": False})
    with _disable_current_modes():
        candidate = current_handler().traced(launch, dynamic=examples.has_symbols)
    if candidate is None:
        return variable
    if tx is None and not getattr(import_module(CACHE_MODULE).AOTAutogradCacheDetails, "has_farm_choices", False):
        raise LookupError("AOTAutograd's cache would keep the winner after the next pull")
    if examples.has_symbols and variable.kernel.early_config_prune:
        # At other sizes the pruning may reject it. PyTorch traces the pruning, and guards the graph on the outcome.
        _tracing.after_pruning = candidate
        return variable
    return _with_kernel(variable, launch.pinned(launch.config(candidate)))


def _pinned_after_pruning(variable: Any) -> Any:
    """Narrows an autotuner that PyTorch has pruned to the config that waits for that, if the config has survived."""
    kernel, wanted = variable.kernel, _tracing.after_pruning
    if wanted is None or kernel.early_config_prune:
        return variable
    _tracing.after_pruning = None
    # PyTorch has added the values of the kernel's heuristics to each config.
    config = next((config for config in kernel.configs if wanted.items() <= flatten(config).items()), None)
    return variable if config is None else _with_kernel(variable, Launch(kernel, (), {}).pinned(config))


def _with_kernel(variable: Any, kernel: Any) -> Any:
    pinned = type(variable)(kernel=kernel, kernel_idx=None, grid=variable.grid)
    pinned.kernel_source = getattr(variable, "kernel_source", None)
    return pinned


class _Examples:
    """Makes plain values in place of one launch's traced arguments, without adding a guard to the graph."""

    def __init__(self) -> None:
        self.has_symbols = False
        self._storages: dict[Any, Any] = {}  # a meta storage for each traced one, so that aliasing is kept

    def of(self, value: Any) -> Any:
        """Returns a meta tensor for a tensor, and its hint for a symbolic number."""
        import torch
        from torch._dynamo.variables import VariableTracker
        from torch._subclasses.functional_tensor import mb_unwrap_functional_tensor

        if isinstance(value, VariableTracker):
            value = value.realize()
            if value.is_python_constant():
                return value.as_python_constant()
            if not hasattr(value, "proxy"):
                return SimpleNamespace()
            value = value.proxy.node.meta["example_value"]
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            self.has_symbols = True
            return value.node.hint or 0
        if not isinstance(value, torch.Tensor):
            return value
        sizes, strides = ([self.of(size) for size in sizes] for sizes in (value.shape, value.stride()))
        offset, traced = self.of(value.storage_offset()), mb_unwrap_functional_tensor(value).untyped_storage()
        with torch.utils._python_dispatch._disable_current_modes():
            storage = self._storages.setdefault(traced, torch.UntypedStorage(0, device="meta"))
            return torch.empty(0, dtype=value.dtype, device="meta").set_(storage, offset, sizes, strides)
