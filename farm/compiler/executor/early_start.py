"""Launches a call's CUDA graph before its weights have been checked, so that the GPU works while the host checks them.

Weights seldom change. If the check finds that some have, the graph's results are dropped and the call runs as usual.
"""

import weakref
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch

from farm.compiler.executor import flags, replays
from farm.compiler.executor.arena import Arena
from farm.compiler.executor.binding import Binding
from farm.compiler.executor.changes import Round
from farm.compiler.executor.cuda_graphs import Tensors
from farm.compiler.executor.memory import storage_address
from farm.compiler.executor.tensor_fields import places_and_states
from farm.compiler.executor.weights import refresh_count
from farm.compiler.graph.nodes import Node


def flag_state(weights: Sequence[torch.Tensor]) -> list[Any]:
    """Returns what stays equal for as long as flagged weights are not written or moved. It starts with their flags."""
    counts = flags.times_set(), replays.count(), refresh_count()
    with Round():
        return [flags.are_flagged(weights), counts, *places_and_states(weights)]


class EarlyStart:
    """Remembers the weights of an arena's last call."""

    def __init__(self, binding: Binding, weights: dict[Node, Any], read: Collection[Node], state: list[Any]) -> None:
        """Takes the weights, those that a step may `read` as given, and their `flag_state` before the binding."""
        self._binding = weakref.ref(binding)  # which ends when one of the weights is freed
        # The memory at an old address may be gone. The first and the last weights tell a module's instances apart.
        needed, last = {*read, *binding.in_place}, len(weights) - 1
        self._pinned = [n for n, node in enumerate(weights) if node in needed or n in (0, 1, last - 1, last)]
        self._addresses = self._addresses_of(list(weights.values()))
        are_flagged = all(flag for node, flag in zip(weights, state[0], strict=True) if node in binding.copied)
        self._state = state if are_flagged else None

    def start(
        self, arena: Arena, sizes: Hashable, args: Sequence[Any], weights: list[Any]
    ) -> tuple[Binding, Tensors] | None:
        """Launches the graph for these sizes and the last call's weights, if there is one, and returns its results."""
        binding = self._binding()
        graphs = binding.cuda_graphs.get(arena) if binding and not binding.has_indices else None  # old ones may be bad
        if not binding or not graphs or graphs.moves != arena.moves or self._addresses_of(weights) != self._addresses:
            return None
        results = graphs.replay(sizes, args)
        return None if results is None else (binding, results)

    def unchanged_binding(self, state: list[Any]) -> Binding | None:
        """Returns the last call's binding, if this `flag_state` alone shows that no weight has changed."""
        return self._binding() if state == self._state else None

    def _addresses_of(self, weights: list[Any]) -> list[int]:
        return list(map(storage_address, map(weights.__getitem__, self._pinned)))
