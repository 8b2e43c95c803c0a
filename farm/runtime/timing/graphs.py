"""Sends the graphs that torch.compile makes in a timed program through the stopwatch, whatever their backend."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from time import monotonic
from types import ModuleType
from typing import Any

from farm.canonical import Json
from farm.runtime.imports import when_imported
from farm.runtime.timing.log import BACKWARD
from farm.runtime.timing.samples import sample_tensors
from farm.runtime.timing.timer import Entry, start_up, state, stopwatch

_MAX_NAMED_INPUTS = 2
_SLOW_IMPORTS = ("torch._dynamo", "torch._inductor.compile_fx")  # which may come after a program's first launch


class _ImportClock:
    """Stands on `sys.meta_path` and finds nothing, but counts the import of PyTorch's compilers as start-up."""

    def __init__(self) -> None:
        self._starts: dict[str, float] = {}

    def find_spec(self, name: str, *_: object) -> None:
        if name in _SLOW_IMPORTS:
            self._starts[name] = monotonic()

    def note_end(self, module: ModuleType) -> None:
        if module.__name__ in self._starts and (watch := stopwatch()):
            watch.note_start_up(self._starts[module.__name__])


def install() -> None:
    sys.meta_path.insert(0, clock := _ImportClock())
    for name in _SLOW_IMPORTS:
        when_imported(name, clock.note_end)
    when_imported("torch._dynamo.callback", _time_compilations)
    when_imported("torch._dynamo.output_graph", _time_graphs)


def _time_compilations(module: ModuleType) -> None:
    """Counts tracing, compiling and recording CUDA graphs as start-up. `reset` would drop a registered callback."""
    original = module.CompilationCallbackHandler.install_callbacks

    @contextmanager
    def install_callbacks(*args: Any, **kwargs: Any) -> Iterator[None]:
        with start_up(), original(*args, **kwargs):
            yield

    module.CompilationCallbackHandler.install_callbacks = install_callbacks


def _time_graphs(module: ModuleType) -> None:
    original = module.OutputGraph.call_user_compiler

    @wraps(original)
    def call_user_compiler(output: Any, graph: Any, inputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if not (entry := _entry(output, graph, inputs)):
            return original(output, graph, inputs, *args, **kwargs)
        with start_up(entry):
            compiled = original(output, graph, inputs, *args, **kwargs)
        return timed_graph(compiled, entry)

    module.OutputGraph.call_user_compiler = call_user_compiler


def _entry(output: Any, graph: Any, inputs: Sequence[Any]) -> Entry | None:
    """Returns a graph's entry, or None if it is to be exported or is only traced, as by `torch.cond`."""
    import torch

    from farm.runtime.inductor.graphs import graph_device, graph_key, is_dynamic

    try:
        if output.export or output.package or "eager" in getattr(output.compiler_fn, "__name__", ""):
            return None
        function, key = _function_name(output.root_tx), graph_key(graph, inputs)
    except Exception:  # a graph that farm cannot describe counts as the program's other work
        return None
    tensors = [each for each in inputs if isinstance(each, torch.Tensor) and not isinstance(each, torch.nn.Parameter)]
    shapes = ["x".join(map(str, each.shape)) for each in tensors if each.ndim][:_MAX_NAMED_INPUTS]
    name = " ".join([function, *(["of any size"] if is_dynamic(inputs) else shapes)])
    return Entry(key, name, is_tunable=True, on_gpu=graph_device(graph, inputs).type == "cuda")


def _function_name(frame: Any) -> str:
    """Names the function that Dynamo has traced. A decorator's wrapper around a module is named after the module."""
    _, is_nested, name = frame.f_code.co_qualname.rpartition("<locals>.")
    modules = (each for each in frame.f_locals.values() if isinstance(each, sys.modules["torch"].nn.Module))
    return next((type(each).__name__ for each in modules), name) if is_nested else name


def timed_graph(function: Callable[..., Any], entry: Entry) -> Callable[..., Any]:
    """Returns a compiled graph whose calls, and those of its backward graph, are timed as the entry's."""

    def first_outputs(results: Any) -> Json:
        results = results if isinstance(results, tuple | list) else [results]
        _time_backward(results, entry)
        return sample_tensors({f"output {number}": each for number, each in enumerate(results)})

    def timed(*args: Any, **kwargs: Any) -> Any:
        if state.is_compiling or not (watch := stopwatch()):
            return function(*args, **kwargs)
        return watch.call(entry, lambda: function(*args, **kwargs), first_outputs)

    return timed


def _time_backward(results: Sequence[Any], forward: Entry) -> None:
    """Times the backward graph too. It is the method of a class that AOTAutograd makes for this forward graph alone."""
    import torch

    nodes = [node for each in results if (node := getattr(each, "grad_fn", None))]
    nodes += [parent for node in nodes if not hasattr(node, "_forward_cls") for parent, _ in node.next_functions]
    for node in nodes:
        owner: Any = getattr(node, "_forward_cls", None)
        if owner and owner.__name__ == "CompiledFunction" and not hasattr(owner, "farm_entry"):
            key, name = forward.key + BACKWARD, f"{forward.name}, backward"
            owner.farm_entry = replace(forward, key=key, name=name, is_tunable=False, log=None)
            owner.backward = staticmethod(torch.compiler.disable(timed_graph(owner.backward, owner.farm_entry)))
