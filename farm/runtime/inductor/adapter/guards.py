"""Limits the sizes that a dynamic graph is run at, so that Dynamo compiles again where another recipe applies.

The limits are guards of Dynamo's alone. As facts about the graph's symbols they would change Inductor's code and cache
entries, and `mark_dynamic` would refuse them.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from torch._dynamo import config
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource, TensorPropertySource
from torch._guards import CompileContext

from farm.runtime.inductor.outlines import Outline
from farm.runtime.inductor.ranges import Limits

_MARKS = ("_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices")


def limit_sizes(graph: Any, outline: Outline, within: Limits, outside: Iterable[Limits]) -> None:
    """Has the graph being compiled run only at sizes that are `within` some limits, and `outside` each of others."""
    sources = _sources(graph)
    sizes = {
        index: sources[position].name + ("" if dimension is None else f".size()[{dimension}]")
        for index, (position, dimension) in outline.inputs.items()
        if index in outline.symbolic and sources[position] is not None
    }

    def condition(limits: Limits) -> str:
        return " and ".join(
            dict.fromkeys(
                f"{low} <= {sizes.get(at, outline.numbers[at])} <= {high}" for at, (low, high) in limits.items()
            )
        )

    # A guard that failed on the call at hand would be an error.
    others = [
        each for each in outside if any(not low <= outline.numbers[at] <= high for at, (low, high) in each.items())
    ]
    conditions = [condition(within)] * bool(within) + [f"not ({condition(each)})" for each in others]
    if sizes and conditions:
        install_guard(GlobalStateSource().make_guard(partial(_add_guard, conditions=tuple(conditions))))
        config.recompile_limit += 1  # beyond it Dynamo runs a frame in eager mode, and this guard may cost a graph


def is_marked_dynamic(inputs: Sequence[Any]) -> bool:
    """Says whether the program has marked a dimension as dynamic, so that no retrace can fix it."""
    return any(getattr(value, mark, None) for value in inputs for mark in _MARKS)


def input_names(graph: Any) -> list[str | None]:
    """Names each input of the graph being compiled, alike in every graph of its frame. A tensor's size has no name."""
    frame = CompileContext.current_compile_id().frame_id
    return [
        None if isinstance(each, TensorPropertySource | None) else f"{frame} {each.name}" for each in _sources(graph)
    ]


def _sources(graph: Any) -> list[Any]:
    return [node._dynamo_source for node in graph.graph.find_nodes(op="placeholder")]


def _add_guard(builder: Any, guard: Any, conditions: tuple[str, ...]) -> None:
    explained = [f"{each}  # farm has another recipe, or none, for other sizes" for each in conditions]
    builder.add_python_lambda_leaf_guard_to_root(list(conditions), explained)
