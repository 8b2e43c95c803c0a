"""Counts the replays of a program's own CUDA graphs, since a captured optimiser writes weights without a trace.

PyTorch has no hook for a replay, so its method is wrapped once a weight on a GPU is flagged.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

import torch

_count = 0
_exempt: WeakSet[Any] = WeakSet()


def count() -> int:
    return _count


def exempt(graph: torch.cuda.CUDAGraph) -> None:
    """Leaves a graph that writes to no weight out of the count."""
    _exempt.add(graph)


@cache
def start_counting() -> None:
    """Wraps the base class's method, which also reaches a `graph.replay` that the program has already bound."""
    torch._C._CUDAGraph.replay = _counted(torch._C._CUDAGraph.replay)


def _counted(replay: Callable[[Any], None]) -> Callable[[Any], None]:
    @wraps(replay)
    def call(graph: Any) -> None:
        global _count
        replay(graph)
        if graph not in _exempt:
            _count += 1

    return call
