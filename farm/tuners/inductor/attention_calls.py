"""Records the FlexAttention calls that a model makes, as data from which a worker rebuilds each call alone.

A call keeps its real block mask, since that decides which tiles are fastest. Its queries, keys and values are random.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, GraphModule
from torch.fx.node import map_aggregate

from farm.canonical import Json, digest
from farm.runtime.capture.graphs.contents import fill, summarise
from farm.runtime.capture.graphs.decoding import empty_tensor, inputs_of, runnable_graph
from farm.runtime.capture.graphs.encoding import encode_graph
from farm.runtime.inductor.adapter.attention import attention_nodes
from farm.runtime.inductor.adapter.compiling import unlimited_recompiles
from farm.runtime.inductor.adapter.failures import optional
from farm.runtime.inductor.graphs import uses_tf32
from farm.tuners.inductor.model import InductorModel
from farm.tuners.inductor.training import Backward

_MOST_KEPT_FLOATS = 1 << 16  # of a larger tensor that a score function reads, such as a bias, only the spread is kept
_EXTRA_OUTPUTS = {"OUTPUT_LOGSUMEXP": 1, "OUTPUT_MAX": 2}  # the kernel option that asks for each, and its position


@dataclass
class AttentionCall:
    """Holds one distinct call, and how often the model makes it."""

    spec: Json  # the "graph" of that call alone, the "contents" of its inputs, and whether it uses "tf32"
    density: float  # the share of the mask's blocks that are not skipped
    count: int = 0


def attention_calls(model: InductorModel) -> list[AttentionCall]:
    """Runs a model's last call in eager mode, and returns its FlexAttention calls, the commonest first."""
    calls: dict[str, AttentionCall] = {}

    def recording(operator: Callable[..., Any]) -> Callable[..., Any]:
        def flex_attention(*arguments: Any) -> Any:
            with optional("recording a FlexAttention call"):
                call, identity = _recorded(operator, arguments)
                calls.setdefault(identity, call).count += 1
            return operator(*arguments)

        return flex_attention

    def backend(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        for module, node in list(attention_nodes(graph)):
            node.target = recording(node.target)
            module.recompile()
        return graph.forward

    torch.compiler.reset()
    with unlimited_recompiles(), model.repeating():
        model.forward(model.compiled(backend))
    torch.compiler.reset()
    return sorted(calls.values(), key=lambda call: -call.count)


def call_as_model(spec: Json, is_filled: bool = True) -> InductorModel:
    """Rebuilds a call as a model whose module is a graph. Unfilled inputs are enough to compile it."""
    stored, inputs = spec["graph"], []
    if is_filled:
        torch.manual_seed(0)
    for node, contents in zip(inputs_of(stored), spec["contents"], strict=True):
        tensor = empty_tensor(node["example"], {})
        inputs.append(
            (fill(tensor, contents) if is_filled else tensor).requires_grad_(node["example"]["requires_grad"])
        )
    return InductorModel(
        runnable_graph(stored["nodes"]),
        tuple(inputs),
        spec["tf32"],
        backward=Backward() if stored["gradients"] else None,
        autocast=getattr(torch, stored["autocast"].removeprefix("torch.")) if stored["autocast"] else None,
        device=stored["device"],
    )


def _recorded(operator: Callable[..., Any], arguments: Sequence[Any]) -> tuple[AttentionCall, str]:
    """Returns a call, and a digest that is equal for calls with the same functions, shapes and block mask."""
    graph, tensors = _alone(operator, arguments)
    query, key, _, _, mask, scale = arguments[:6]
    deviations = (1 / (abs(scale or 1) * math.sqrt(query.shape[-1])), 1, 1)  # then the scores have a deviation of one
    contents: list[Json] = [{"low": -4 * each, "high": 4 * each, "mean": 0, "deviation": each} for each in deviations]
    for tensor in tensors[len(contents) :]:
        contents.append(
            summarise(tensor, is_layout=not tensor.is_floating_point() or tensor.numel() <= _MOST_KEPT_FLOATS)
        )
    spec = {"graph": encode_graph(graph, tensors), "contents": contents, "tf32": uses_tf32(query)}
    partial_blocks, _, full_blocks = mask[2:5]
    blocks = partial_blocks + (0 if full_blocks is None else full_blocks)
    density = float(blocks.float().mean()) / math.ceil(key.shape[-2] / mask[-2])
    layout = [each for each, tensor in zip(contents, tensors, strict=True) if any(tensor is part for part in mask)]
    return AttentionCall(spec, density), digest([spec["graph"], layout])


def _alone(operator: Callable[..., Any], arguments: Sequence[Any]) -> tuple[GraphModule, list[torch.Tensor]]:
    """Returns a graph that makes one call and returns what its kernel writes, with the inputs of that graph."""
    root, graph, tensors = torch.nn.Module(), Graph(), list[torch.Tensor]()

    def as_input(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        node = graph.placeholder(f"input_{len(tensors)}")
        node.meta["example_value"] = value
        tensors.append(value)
        return node

    def as_attribute(value: Any) -> Any:
        if not isinstance(value, GraphModule):
            return value
        root.add_module(name := f"function_{len(list(root.children()))}", value)
        return graph.create_node("get_attr", name)

    with_nodes: Any = map_aggregate(map_aggregate(tuple(arguments), as_input), as_attribute)
    results = graph.call_function(operator, with_nodes)
    extra = (
        graph.call_function(getitem, (results, at)) for name, at in _EXTRA_OUTPUTS.items() if arguments[6].get(name)
    )
    graph.output((graph.call_function(getitem, (results, 0)), *(graph.call_method("detach", (x,)) for x in extra)))
    return GraphModule(root, graph), tensors
