"""Lets a graph that calls a user's operators be run again without calling them, since they may have effects.

One real run records their results. In later runs those are further inputs of the graph, and the operators' operands are
further outputs, so a check covers all that is computed before and after them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from farm.compiler.graph.importer import KNOWN_NAMESPACES
from farm.compiler.graph.nodes import UntraceableError
from farm.compiler.graph.trace import GraphRunner
from farm.runtime.backend.probes import with_values


def user_calls(module: fx.GraphModule) -> list[fx.Node]:
    """Returns an ATen graph's calls of operators that are neither PyTorch's nor ours."""
    return [node for node in module.graph.nodes if getattr(node.target, "namespace", "aten") not in KNOWN_NAMESPACES]


class RecordedRun:
    """Runs an ATen graph once in PyTorch. It holds the `outputs`, and the `results` of the user's operators."""

    def __init__(self, module: fx.GraphModule, args: Sequence[Any]) -> None:
        self._targets, self._arguments = {node.target for node in user_calls(module)}, len(args)
        self._calls: list[tuple[Any, pytree.TreeSpec]] = []
        self.results: list[Any] = []
        self.result_operators: list[Any] = []  # the operator that gave each result
        with _Replacing(self._targets, self._record):
            self.outputs: Sequence[Any] = module(*args)

    def _record(self, operator: Any, args: Any, kwargs: Any) -> Any:
        result = operator(*args, **kwargs)
        leaves, spec = pytree.tree_flatten(result)
        self._calls.append((operator, spec))
        self.results += [with_values(x, x) if torch.is_tensor(x) else x for x in leaves]  # a buffer may be reused
        self.result_operators += [operator] * len(leaves)
        return result

    def replayed(self, runner: GraphRunner) -> GraphRunner:
        """Returns a form of the graph's runner that takes the operators' results last, and returns their operands last.

        It raises UntraceableError if the runner calls other operators than the recorded run did.
        """

        def run(values: Sequence[Any]) -> list[Any]:
            calls, results, operands = iter(self._calls), iter(values[self._arguments :]), []
            given = {x.untyped_storage() for x in values if torch.is_tensor(x)}

            def replay(operator: Any, args: Any, kwargs: Any) -> Any:
                recorded, spec = next(calls, (None, None))
                if recorded is not operator or spec is None:
                    raise UntraceableError(f"its compiled form calls {operator} out of turn")
                for x in pytree.tree_leaves((args, kwargs)):  # the executor writes over its intermediate results
                    operands.append(x.clone() if torch.is_tensor(x) and x.untyped_storage() not in given else x)
                return pytree.tree_unflatten([next(results) for _ in range(spec.num_leaves)], spec)

            with _Replacing(self._targets, replay):
                outputs = runner(values[: self._arguments])
            if skipped := next(calls, None):
                raise UntraceableError(f"its compiled form does not call {skipped[0]}")
            return [*outputs, *operands]

        return run


class _Replacing(TorchDispatchMode):
    """Calls `replacement`, with the operator and its arguments, in the place of each of the `targets`."""

    def __init__(self, targets: set[Any], replacement: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._targets, self._replacement = targets, replacement

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._targets:
            return self._replacement(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))
