"""`torch.compile(model, backend="farm")`. Importing this imports no framework, since torch lists backends freely."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from farm.runtime.backend.options import parse_options


def compile_graph(
    graph: Any, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Compiles nothing yet: that waits for a call, when sizes are numbers and tensors are real.

    `mode` names presets of Inductor, and changes nothing here.
    """
    checked = parse_options(options or {})
    from farm.runtime.backend.dispatch import Dispatcher
    from farm.runtime.backend.serving import Server

    dispatcher = Dispatcher(graph, examples, Server(checked))
    return lambda *args: dispatcher(*args)  # Dynamo wraps plain functions
