"""Implements `torch.compile(model, backend="farm")`.

Importing this imports no framework, so listing torch's backends stays cheap.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from farm.runtime.backend.options import parse_options
from farm.runtime.backend.tvm_import import import_tvm
from farm.runtime.capture.graphs.hooks import compile_recorded


def compile_graph(
    graph: Any, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Returns the function that Dynamo calls in place of `graph`.

    Nothing is compiled until that is called, when sizes are numbers and tensors are real. `mode` names presets of
    Inductor, and changes nothing here.
    """
    checked = parse_options(options or {})
    from farm.runtime.backend.opaque_layers import left_to_pytorch

    if checked.keep_pytorch and (in_pytorch := left_to_pytorch(graph)):
        return in_pytorch
    import_tvm()
    from farm.runtime.backend.dispatch import Dispatcher
    from farm.runtime.backend.graph_compiler import GraphCompiler
    from farm.runtime.backend.unchanged_floats import unchanged_floats_fixed

    with unchanged_floats_fixed(graph, examples):
        dispatcher = compile_recorded(
            graph, examples, lambda: Dispatcher(graph, examples, GraphCompiler(checked), caches=True)
        )
    return lambda *args: dispatcher(*args)  # Dynamo wraps plain functions
