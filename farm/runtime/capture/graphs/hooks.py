"""Records the graphs that Dynamo gives to Inductor and to the farm backend. Importing this imports no framework."""

import copy
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from farm.runtime.activation import active
from farm.runtime.capture.session import CaptureSettings

_SEARCHES = ("max_autotune", "max_autotune_gemm", "max_autotune_pointwise", "coordinate_descent_tuning")


def install() -> None:
    """Hooks torch.compile's call of Inductor, which is outside any hook that serves winners."""
    import torch

    stock = torch._TorchCompileInductorWrapper.__call__

    @wraps(stock)
    def call(self: Any, graph: Any, inputs: Sequence[Any], **keywords: Any) -> Any:
        from torch._inductor import config

        settings = CaptureSettings.in_force()
        if settings is None or not _is_from_dynamo(graph):
            return stock(self, graph, inputs, **keywords)
        from farm.runtime.capture.graphs.recorder import RecordedGraph

        recorded, activation = RecordedGraph(settings, "inductor", graph, inputs), active()
        if self.config.get("freezing", config.freezing):
            recorded.refuse("its weights are frozen, and models are tuned without `freezing`")
        if not (activation and any(section.tuner == "inductor" for section in activation.folder.sections())):
            recorded.is_wanted = True  # nothing is served to Inductor, so nothing reports a miss
        if not settings.misses_only:
            self = copy.copy(self)
            self.config = self.config | {x: False for x in _SEARCHES if self.config.get(x, getattr(config, x, False))}
        return recorded.compile(lambda: stock(self, graph, inputs, **keywords), inputs)

    torch._TorchCompileInductorWrapper.__call__ = call


def compile_recorded(graph: Any, inputs: Sequence[Any], backend: Callable[[], Callable[..., Any]]) -> Any:
    """Calls the farm backend for a graph, which is recorded if a capture is under way."""
    settings = CaptureSettings.in_force()
    if settings is None or not _is_from_dynamo(graph):
        return backend()
    from farm.runtime.capture.graphs.recorder import RecordedGraph

    return RecordedGraph(settings, "model", graph, inputs).compile(backend, inputs)


def note_miss() -> None:
    """Says that the graph which is being compiled or run lacks a winner, so that `--save-misses` records it."""
    recorder = sys.modules.get(f"{__package__}.recorder")
    if recorder and (graph := recorder.current_graph.get()):
        graph.is_wanted = True


def _is_from_dynamo(graph: Any) -> bool:
    return hasattr(graph, "compile_subgraph_reason")
