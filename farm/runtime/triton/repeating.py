"""Repeats a plain kernel's launch straight on its binary, which wins back the time spent on the launch's signature.

Launches with one signature have one binary and one grid, so Triton need not work those out again.
"""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from triton.compiler import CompiledKernel
from triton.runtime.driver import driver
from triton.runtime.jit import JITFunction

from farm.records.types import Candidate
from farm.runtime.triton.constants import StockBinary
from farm.runtime.triton.launch import Launch, Launcher


def repeating(launch: Launch, candidate: Candidate, run: Launcher, result: Any) -> Launcher:
    """Returns a quicker form of `run` for launches with this one's signature, or else `run`.

    `run` has just run the launch on the candidate, and returned `result`. What is returned holds none of its tensors.
    """
    parameters = inspect.signature(launch.function).parameters
    is_plain = type(launch.kernel) is JITFunction and all(x.kind is not x.VAR_POSITIONAL for x in parameters.values())
    if is_plain and isinstance(result, CompiledKernel | StockBinary):
        with suppress(AttributeError, TypeError, ValueError):  # a Triton whose private parts have moved
            return _on_binary(launch, candidate, run, result, parameters)
    return run


def _on_binary(
    launch: Launch, candidate: Candidate, run: Launcher, result: Any, parameters: Mapping[str, inspect.Parameter]
) -> Launcher:
    kernel, changes = launch.kernel, launch.changes(candidate)
    changed, binary = (launch.changed(candidate), result.changed()) if changes else (launch, result)
    named = {name: changed.named.get(name, x.default) for name, x in parameters.items()}
    grid = changed.kwargs["grid"]
    runner = (binary.binary if changes else binary)[(*(grid(named) if callable(grid) else grid), 1, 1)[:3]]
    later = [(name, x.default) for name, x in parameters.items()][len(launch.args) :]
    new = [(index, changes[name]) for index, name in enumerate(parameters) if name in changes]
    current_device, current_stream = driver.active.get_current_device, driver.active.get_current_stream
    device, hooks = current_device(), kernel.pre_run_hooks
    used = [(name, *each) for (name, _), each in kernel.used_global_vals.items()]  # Triton raises if one has changed

    def repeat(*args: Any, **kwargs: Any) -> Any:
        is_unusual = kwargs["warmup"] or hooks or current_device() != device
        if is_unusual or (used and any(scope.get(name) != value for name, value, scope in used)):
            return run(*args, **kwargs)
        values = [*args, *[kwargs.get(name, default) for name, default in later]]
        for index, value in new:
            values[index] = value
        runner(*values, stream=current_stream(device))
        return StockBinary(lambda: run(*args, **kwargs | {"warmup": True}), lambda: binary) if changes else binary

    return repeat
