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
    """Returns the function that starts the binary which gave `result`, and calls `run` for any unusual launch."""
    kernel, changes = launch.kernel, launch.changes(candidate)
    changed, binary = (launch.changed(candidate), result.changed()) if changes else (launch, result)
    grid = changed.kwargs["grid"]
    if callable(grid):
        given = changed.named
        grid = grid({name: given.get(name, x.default) for name, x in parameters.items()})
    # A `ChangedBinary` adapts the program's grid, and this one is adapted already.
    start = (binary.binary if changes else binary)[(*grid, 1, 1)[:3]]
    keyword_defaults = [(name, x.default) for name, x in parameters.items()][len(launch.args) :]
    new_constants = [(index, changes[name]) for index, name in enumerate(parameters) if name in changes]
    current_device, current_stream = driver.active.get_current_device, driver.active.get_current_stream
    device, hooks = current_device(), kernel.pre_run_hooks
    used_globals = [(name, *each) for (name, _), each in kernel.used_global_vals.items()]  # Triton refuses a change

    def repeat(*args: Any, **kwargs: Any) -> Any:
        is_unusual = kwargs["warmup"] or hooks or current_device() != device
        if is_unusual or (used_globals and any(scope.get(name) != value for name, value, scope in used_globals)):
            return run(*args, **kwargs)
        values = [*args, *[kwargs.get(name, default) for name, default in keyword_defaults]]
        for index, value in new_constants:
            values[index] = value
        start(*values, stream=current_stream(device))
        return StockBinary(lambda: run(*args, **kwargs | {"warmup": True}), lambda: binary) if changes else binary

    return repeat
