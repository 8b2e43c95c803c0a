"""Sends each call of one of Dynamo's graphs to the version that was compiled for its shapes, or to PyTorch."""

import logging
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from farm.compiler.graph.importer import UntraceableError
from farm.compiler.graph.trace import DynamoGraph, GraphRunner, Traced, functional
from farm.errors import FallbackWarning
from farm.runtime.backend.gradients import with_gradients

logger = logging.getLogger("farm")

_MAX_SHAPES = 32
_tracing = threading.RLock()  # PyTorch's tracers keep global state


class PyTorchWinsError(Exception):
    """Raised when PyTorch runs a graph faster than its compiled form does. The message says by how much."""


class Dispatcher:
    """Stands in for one of Dynamo's graphs, and compiles a version of it for each new set of shapes and numbers.

    `compiler` is given each traced version. If it raises UntraceableError or PyTorchWinsError, PyTorch runs that
    version from then on, with a warning.
    """

    def __init__(
        self, module: fx.GraphModule, examples: Sequence[Any], compiler: Callable[[Traced], GraphRunner]
    ) -> None:
        self._graph, self._compiler = DynamoGraph(module, examples), compiler
        outputs = module.graph.output_node().args[0]
        self._has_outputs = bool(outputs)
        results = (x.meta.get("example_value") if isinstance(x, fx.Node) else None for x in outputs or ())
        self._differentiable = [n for n, x in enumerate(results) if getattr(x, "requires_grad", False)]
        self._non_weights = [
            n for n, weight in zip(self._graph.tensors, self._graph.weights, strict=True) if not weight
        ]
        self._versions: dict[Hashable, Callable[[Sequence[Any]], Any]] = {}
        self._warned: set[str] = set()

    def __call__(self, *args: Any) -> Any:
        numbers = [args[n].item() if isinstance(args[n], torch.Tensor) else args[n] for n in self._graph.numbers]
        key = (*numbers, *((args[n].shape, args[n].stride()) for n in self._non_weights))
        if version := self._versions.get(key):
            return version(args)
        with _tracing:
            try:
                version = self._versions.get(key) or self._new_version(args)
                results = version(args)
            except UntraceableError as error:
                self._warn(f"farm runs a graph in PyTorch: {error}")
            except PyTorchWinsError as error:
                logger.warning("farm keeps a graph in PyTorch: %s", error)
            else:
                self._versions[key] = version
                return results
            if len(self._versions) < _MAX_SHAPES:
                self._versions[key] = lambda args: self._graph.module(*args)
        return self._graph.module(*args)

    def _new_version(self, args: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
        """Returns the function that runs the graph on arguments like these. Its first call traces and compiles."""
        if not self._has_outputs:
            raise UntraceableError(f"it has no outputs ({', '.join(_operators(self._graph.module))})")
        if len(self._versions) >= _MAX_SHAPES:
            raise UntraceableError(f"it has been compiled for {_MAX_SHAPES} input shapes already; pad to fewer")
        module, indices, differentiable = self._graph.specialized(args), self._graph.tensors, self._differentiable
        needs_grad = bool(differentiable) or (torch.is_grad_enabled() and any(args[n].requires_grad for n in indices))

        def compiler(traced: Traced) -> GraphRunner:
            if needs_grad and (traced.changes_arguments or traced.is_random):
                raise UntraceableError("it trains; for inference, call eval() and use torch.no_grad()")
            return self._compiler(traced)

        compiled = functional(self._graph, module, compiler)

        def run(args: Sequence[Any]) -> Any:
            tensors = [args[n] for n in indices]
            if not needs_grad:
                return compiled(*tensors)
            outputs = compiled(*(x.detach() for x in tensors))
            return with_gradients(outputs, differentiable, module, tensors) if differentiable else outputs

        return run

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, FallbackWarning, stacklevel=2)


def _operators(module: fx.GraphModule) -> list[str]:
    """Returns the names of what the graph calls, for a message."""
    calls = (node.target for node in module.graph.nodes if node.op.startswith("call"))
    return list(dict.fromkeys(getattr(target, "__name__", str(target)) for target in calls))
