"""Sends each call of one of Dynamo's graphs to a compiled version that takes its sizes, or to PyTorch."""

import logging
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

from farm.compiler.graph.nodes import UntraceableError
from farm.compiler.graph.trace import DynamoGraph, GraphRunner, Traced, functional, is_weight, symbolic
from farm.errors import FallbackWarning
from farm.runtime.backend.gradients import is_forward_mode, with_gradients
from farm.runtime.backend.trace_cache import cached_trace

logger = logging.getLogger("farm")

_MAX_FIXED_VERSIONS = 32  # of a graph that has no version for all sizes
_tracing = threading.RLock()  # PyTorch's tracers keep global state


class PyTorchWinsError(Exception):
    """Raised when PyTorch runs a graph faster than its compiled form does. The message says by how much."""


class FixedSizesError(Exception):
    """Raised by a version for all sizes, before it runs anything, to have another compiled for those of this call."""


def report_fallback(error: Exception) -> None:
    """Says why PyTorch runs a graph: in the log if it is faster, and otherwise in a warning."""
    if isinstance(error, PyTorchWinsError):
        logger.warning("farm keeps a graph in PyTorch: %s", error)
    else:
        warnings.warn(f"farm runs a graph in PyTorch: {error}", FallbackWarning, stacklevel=2)


@dataclass
class _Version:
    """Holds the function that runs a graph on all of Dynamo's arguments, and that compiles it in its first call."""

    run: Callable[[Sequence[Any]], Any]
    has_run: bool = False


class Dispatcher:
    """Stands in for one of Dynamo's graphs.

    A graph with dynamic shapes gets one version for all sizes. Any other gets a version for each value of its numbers,
    as does one that PyTorch cannot trace with symbolic sizes. `compiler` is given each traced version. If it raises
    UntraceableError or PyTorchWinsError, PyTorch runs that version from then on, with a warning. If it `caches`,
    traces are kept on disk.

    It must be made within Dynamo's call of the backend, so that Dynamo installs the guards that symbolic tracing adds.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        compiler: Callable[[Traced], GraphRunner],
        *,
        caches: bool = False,
    ) -> None:
        self._graph, self._compiler, self._caches = DynamoGraph(module, examples), compiler, caches
        outputs = module.graph.output_node().args[0]
        self._has_outputs = bool(outputs)
        results = (x.meta.get("example_value") if isinstance(x, fx.Node) else None for x in outputs or ())
        self._differentiable = [n for n, x in enumerate(results) if getattr(x, "requires_grad", False)]
        self._non_weights = [
            n for n, weight in zip(self._graph.tensors, self._graph.weights, strict=True) if not weight
        ]
        self._warned: set[str] = set()
        self._fixed: dict[Hashable, _Version] = {}
        self._dynamic = self._dynamic_version(examples)

    def __call__(self, *args: Any) -> Any:
        if is_forward_mode():
            return self._in_pytorch(args, "it is differentiated in forward mode")
        if self._fixed and (version := self._fixed.get(self._key(args))):
            return self._run(version, args)
        if self._dynamic:
            with suppress(FixedSizesError):
                return self._run(self._dynamic, args)
        if not self._has_outputs:
            return self._in_pytorch(args, f"it has no outputs ({', '.join(_operators(self._graph.module))})")
        if not self._dynamic and len(self._fixed) >= _MAX_FIXED_VERSIONS:
            return self._in_pytorch(args, f"it has been compiled for {_MAX_FIXED_VERSIONS} sets of numbers already")
        return self._run(self._fixed.setdefault(self._key(args), self._fixed_version(args)), args)

    def _key(self, args: Sequence[Any]) -> Hashable:
        numbers = [args[n].item() if isinstance(args[n], torch.Tensor) else args[n] for n in self._graph.numbers]
        numbers = [x.hex() if type(x) is float else x for x in numbers]  # which tells 0 from -0, and NaN equals
        return (*numbers, *((args[n].shape, args[n].stride()) for n in self._non_weights))

    def _run(self, version: _Version, args: Sequence[Any]) -> Any:
        """Runs a version. If it fails before it has ever run, PyTorch takes its place, and otherwise just this call."""
        try:
            if version.has_run:
                return version.run(args)
            with _tracing:
                results = version.run(args)
                version.has_run = True
                return results
        except (UntraceableError, PyTorchWinsError) as error:
            if not version.has_run:
                version.run, version.has_run = lambda args: self._graph.module(*args), True
            if isinstance(error, UntraceableError):
                return self._in_pytorch(args, str(error))
            report_fallback(error)
        return self._graph.module(*args)

    def _in_pytorch(self, args: Sequence[Any], why: str) -> Any:
        if why not in self._warned:
            self._warned.add(why)
            report_fallback(UntraceableError(why))
        return self._graph.module(*args)

    def _dynamic_version(self, examples: Sequence[Any]) -> _Version | None:
        if not self._has_outputs or not any(isinstance(x, torch.SymInt) for x in examples):
            return None
        module, needs_grad = self._graph.module, self._needs_grad(examples)
        try:
            trace = partial(symbolic, module, examples, detach=needs_grad)
            compiled = self._traced(module, examples, list(map(is_weight, examples)), needs_grad, trace)
        except UntraceableError as error:
            logger.info("farm compiles a graph again for each of its shapes: %s", error)
            return None
        return self._version(compiled, module, range(len(examples)), needs_grad)

    def _fixed_version(self, args: Sequence[Any]) -> _Version:
        module, needs_grad = self._graph.specialized(args), self._needs_grad(args)
        tensors, trace = [args[n] for n in self._graph.tensors], partial(functional, self._graph, module)
        compiled = self._traced(module, tensors, self._graph.weights, needs_grad, trace)
        return self._version(compiled, module, self._graph.tensors, needs_grad)

    def _needs_grad(self, args: Sequence[Any]) -> bool:
        tensors = (args[n] for n in self._graph.tensors)
        return bool(self._differentiable) or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))

    def _traced(
        self, module: fx.GraphModule, examples: Sequence[Any], weights: list[bool], needs_grad: bool, trace: Callable
    ) -> Callable[..., Any]:
        """Returns the wrapper that `trace` makes for our compiler, or an equal one from the cache."""

        def compiler(traced: Traced) -> GraphRunner:
            if needs_grad and (traced.changes_arguments or not traced.can_repeat):
                raise UntraceableError("it trains; for inference, call eval() and use torch.no_grad()")
            return self._compiler(traced)

        return cached_trace(module, examples, weights, compiler, trace) if self._caches else trace(compiler)

    def _version(
        self, compiled: Callable[..., Any], module: fx.GraphModule, positions: Sequence[int], needs_grad: bool
    ) -> _Version:
        """Wraps `compiled`, which stands for `module`. Both take Dynamo's arguments at these positions."""
        differentiable = self._differentiable

        def run(args: Sequence[Any]) -> Any:
            taken = args if len(args) == len(positions) else [args[n] for n in positions]
            if not needs_grad:
                return compiled(*taken)
            outputs = compiled(*(x.detach() if isinstance(x, torch.Tensor) else x for x in taken))
            return with_gradients(outputs, differentiable, module, taken) if differentiable else outputs

        return _Version(run)


def _operators(module: fx.GraphModule) -> list[str]:
    """Returns the names of what the graph calls, for a message."""
    calls = (node.target for node in module.graph.nodes if node.op.startswith("call"))
    return list(dict.fromkeys(getattr(target, "__name__", str(target)) for target in calls))
