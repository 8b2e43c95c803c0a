"""Recognises the FlexAttention kernels of a graph that Inductor is about to lower, and gives them a recipe's configs.

Tiles, stages and warps reach a kernel as the only config that Inductor is offered, so that it times nothing. The other
parameters have no place in a config, and go into the call's kernel options. The program's own options override both.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from farm.canonical import digest
from farm.records.types import Candidate
from farm.runtime.inductor.attention import PARAMETERS, Attention
from farm.runtime.inductor.graphs import described, uses_tf32

_MARK = "farm_attention"  # a key of a node's `meta`
_AS_OPTIONS: dict[str, type] = {"USE_TMA": bool, "SPLIT_KV": int}


def mark_attention(graph: GraphModule, configs: Mapping[str, Candidate]) -> None:
    """Notes the Attention of each FlexAttention node that has fixed sizes, and sets the options of its config."""
    for module, node in attention_nodes(graph):
        position = next(at for at, each in enumerate(node.args) if isinstance(each, dict))
        if attention := _attention_of(module, node, position):
            node.meta[_MARK], chosen = attention, configs.get(attention.key, {})
            if added := {name: kind(chosen[name]) for name, kind in _AS_OPTIONS.items() if chosen.get(name)}:
                node.update_arg(position, added | dict(node.args[position]))
                module.recompile()


def attention_nodes(graph: GraphModule) -> Iterator[tuple[GraphModule, Node]]:
    """Yields the FlexAttention nodes of a graph and of its subgraphs, each with the graph that has it."""
    for module in [each for each in graph.modules() if isinstance(each, GraphModule)]:
        for node in module.graph.nodes:
            is_higher_order = isinstance(node.target, torch._ops.HigherOrderOperator)
            if is_higher_order and node.target.name() in ("flex_attention", "flex_attention_backward"):
                yield module, node


def attention_being_lowered() -> Attention | None:
    return V.graph.current_node.meta.get(_MARK)


def stock_configs(attention: Attention, kernel: str, offered: Callable[[], list[Any]]) -> list[Candidate]:
    """Lists the configs that Inductor has `offered` and that can run: its default, and then those of max-autotune."""
    found: list[Candidate] = []
    for is_searching in (False, True):
        with config.patch(max_autotune=is_searching):
            names = [name for name in PARAMETERS[kernel] if name not in _AS_OPTIONS]
            found += ({x: attention.options.get(x, getattr(each, x.lower())) for x in names} for each in offered())
    return [each for at, each in enumerate(found) if each not in found[:at] and attention.allows(each)]


def with_config(default: Any, chosen: Candidate) -> Any:
    """Returns a copy of one of Inductor's config objects, with the values of `chosen`."""
    changed = copy.copy(default)
    for name in chosen.keys() - _AS_OPTIONS.keys():
        getattr(changed, name.lower())  # it raises if this PyTorch has no such field
        setattr(changed, name.lower(), chosen[name])
    return changed


def _attention_of(module: GraphModule, node: Node, position: int) -> Attention | None:
    """Describes a node whose kernel options are argument `position`, or returns None if a size is symbolic."""
    arguments: Any = node.args
    values = [each.meta.get("val") for each in node.all_input_nodes if each.op != "get_attr"]
    sizes = (size for each in values for size in (each.shape if isinstance(each, torch.Tensor) else [each]))
    if any(isinstance(size, torch.SymInt | torch.SymFloat) for size in sizes):
        return None

    def describe(value: Any) -> Any:
        if isinstance(value, Node):
            is_function = value.op == "get_attr" and isinstance(attrgetter(value.target)(module), GraphModule)
            value = attrgetter(value.target)(module) if is_function else value.meta["val"]
        return f"{value.dtype} {list(value.shape)}" if isinstance(value, torch.Tensor) else described(value)

    is_backward = "backward" in str(node.target)
    own, other = ("bwd_", "fwd_") if is_backward else ("fwd_", "bwd_")
    given = sorted(arguments[position].items(), key=lambda pair: pair[0].startswith(own))
    options = {name.removeprefix(own): value for name, value in given if not name.startswith(other)}
    query, _, value = (each.meta["val"] for each in arguments[:3])
    mask, scale = arguments[position - 2 : position]
    functions = arguments[position - 3 - is_backward : position - 2]
    rest = map_aggregate((functions, mask, scale, arguments[position + 1 :]), describe)
    return Attention(
        is_backward,
        str(query.dtype).removeprefix("torch."),
        query.dtype.itemsize,
        list(query.shape),
        list(value.shape),
        list(mask[-3:-1]),
        options,
        digest([str(rest), uses_tf32(query)]),
    )
