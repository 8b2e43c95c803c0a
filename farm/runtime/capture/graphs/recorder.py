"""Logs the graphs of a captured program from inside it, with the sizes of their calls and summaries of their inputs."""

import math
import re
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule

from farm.canonical import Json, digest
from farm.errors import MissError
from farm.hardware.classes import HardwareClass
from farm.hardware.devices import DEVICE_TYPES, device_class
from farm.runtime.capture.graphs.contents import summarise
from farm.runtime.capture.graphs.decoding import inputs_of
from farm.runtime.capture.graphs.encoding import encode_graph, encode_guards, held_tensors
from farm.runtime.capture.graphs.symbols import describe_symbols
from farm.runtime.capture.session import CaptureSettings, UnreplayableError
from farm.runtime.inductor.graphs import computes_nothing, graph_key
from farm.runtime.inductor.outlines import Outline
from farm.runtime.timing.graphs import timed_graph
from farm.runtime.timing.timer import Entry, start_up, state

_FREE_SAMPLES, _GROWTH = 16, 1.1  # after so many samples, only a call that is this much larger gets another

current_graph: ContextVar["RecordedGraph | None"] = ContextVar("current_graph", default=None)


class RecordedGraph:
    """Records one of Dynamo's graphs. `kind` is the entry that would tune it, "inductor" or "model".

    It must be made before the backend is called, since that changes the graph. Nothing is logged until the graph runs,
    since Dynamo may discard it and trace again, and until it `is_wanted`. It logs these events:

    - {"graph": identity, ...}: the graph itself;
    - {"contents": identity, "sizes": ..., "inputs": ...}: summaries of the largest inputs so far, by their positions;
    - {"call": identity, "sizes": ...}: one call, with the values of the graph's symbols;
    - {"refused": name, "why": ...}: a graph that cannot be rebuilt.
    """

    def __init__(self, settings: CaptureSettings, kind: str, graph: GraphModule, inputs: Sequence[Any]) -> None:
        self._settings, self._name = settings, _frame_name()
        self.is_wanted = not settings.misses_only
        self._lock = threading.Lock()
        self._samples, self._largest = 0, 0
        self._event: Json | None = None
        self._refusal: Exception | None = None
        try:
            self._layouts = _block_mask_positions(graph)
            self._held = list(held_tensors(graph).values())
            self._event = None if computes_nothing(graph) else self._described(kind, graph, inputs)
        except Exception as error:  # the program must go on as it would have
            self._refusal = error

    def compile(self, backend: Callable[[], Callable[..., Any]], inputs: Sequence[Any]) -> Callable[..., Any]:
        """Calls the backend, and returns a function that records each call of what it gave."""
        token = current_graph.set(self)
        try:
            compiled = backend()
        except MissError:
            self._record([each.node.hint if isinstance(each, torch.SymInt) else each for each in inputs])
            raise
        finally:
            current_graph.reset(token)

        # DistributedDataParallel gives the backend parts of the graph that is being timed.
        if (whole := state.entry) and self._event and whole.key != self._event["key"]:
            compiled = timed_graph(compiled, Entry(self._event["key"], self._name, True, whole.on_gpu))

        def run(*arguments: Any) -> Any:
            if TracingContext.try_get():  # it calls each part on fake tensors, to find the next one's inputs
                return compiled(*arguments)
            if self.is_wanted:
                self._record(arguments)
                return compiled(*arguments)
            token = current_graph.set(self)  # the farm backend finds its misses in a call
            try:
                return compiled(*arguments)
            finally:
                current_graph.reset(token)
                if self.is_wanted:
                    self._record(arguments)

        return run

    def refuse(self, why: str) -> None:
        self._event, self._refusal = None, UnreplayableError(why)

    def _described(self, kind: str, graph: GraphModule, inputs: Sequence[Any]) -> Json:
        stored, outline = encode_graph(graph, inputs), Outline.of(graph, inputs)
        hardware = _hardware(kind, stored["device"]).name
        # A float that the program passes is a constant of the rebuilt graph, unlike one that follows from the sizes.
        takes_floats = any("number" in node.get("example", ()) for node in stored["nodes"])
        return {
            "graph": digest([kind, hardware, stored]),
            "kind": kind,
            "hardware": hardware,
            "name": self._name,
            "key": graph_key(graph, inputs),
            "stored": stored,
            "symbols": describe_symbols(graph, inputs, stored, outline),
            "guards": encode_guards(inputs),
            "outline": outline.key,
            "numbers": list(map(repr, outline.numbers)),
            "varying": sorted(
                at for at in outline.symbolic if isinstance(outline.numbers[at], int) or not takes_floats
            ),
        }

    def _record(self, arguments: Sequence[Any]) -> None:
        with self._lock:
            try:
                if self._event:
                    self._log_call(self._event, arguments)
            except Exception as error:
                self._event, self._refusal = None, error
            if failure := self._refusal:
                cause = "" if isinstance(failure, UnreplayableError) else f"{type(failure).__name__}: "
                self._settings.log({"refused": f"a graph of {self._name}", "why": f"{cause}{failure}"})
                self._refusal = None

    def _log_call(self, event: Json, arguments: Sequence[Any]) -> None:
        sizes = {symbol: x.get("value", arguments[x["position"]]) for symbol, x in event["symbols"].items()}
        size = math.prod(max(value, 1) for value in sizes.values())
        is_larger = size > self._largest * (_GROWTH if self._samples >= _FREE_SAMPLES else 1)
        if is_larger and not (event["stored"]["device"] == "cuda" and torch.cuda.is_current_stream_capturing()):
            values = [*arguments, *self._held]
            with start_up():
                summaries = {
                    position: summarise(values[position], node["role"] == "parameter", position in self._layouts)
                    for position, node in enumerate(inputs_of(event["stored"]))
                    if node.get("role") == "input" or ("role" in node and not self._samples)
                }
                if not self._samples:
                    self._settings.log(event)
                self._settings.log({"contents": event["graph"], "sizes": sizes, "inputs": summaries})
            self._samples, self._largest = self._samples + 1, size
        self._settings.log({"call": event["graph"], "sizes": sizes})


def _hardware(kind: str, device: str) -> HardwareClass:
    """Returns the class that the graph's backend looks for winners of."""
    if device not in DEVICE_TYPES:
        raise UnreplayableError(f"it runs on {device}")
    if kind == "inductor":
        return device_class(device)
    from farm.compiler.tir.targets import runtime_threads

    return device_class(device, runtime_threads)


def _frame_name() -> str:
    """Names a graph after the function that Dynamo is tracing or, for a decorator's wrapper, after its module."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    frame = InstructionTranslator.current_tx()
    name = frame.f_code.co_qualname.rpartition("<locals>.")[2]
    if re.search("^inner|wrap|_call_impl", name):
        values = (part for each in frame.f_locals.values() for part in (each[:1] if type(each) is tuple else [each]))
        name = next((type(each).__name__ for each in values if isinstance(each, torch.nn.Module)), name)
    return re.sub(r"[^\w.]|torch_dynamo_resume_in_|\.forward$", "", name) or "graph"


def _block_mask_positions(graph: GraphModule) -> set[int]:
    """Returns the positions of the inputs that say which blocks FlexAttention computes."""
    calls = (node for node in graph.graph.nodes if getattr(node.target, "__name__", "") == "flex_attention")
    parts = {part for node in calls for part in node.args[4] if isinstance(part, torch.fx.Node)}
    return {position for position, node in enumerate(graph.graph.find_nodes(op="placeholder")) if node in parts}
