"""Makes other inputs for a graph's check, since a first call is often a warm-up on zeros that any kernel gets right."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

_RESHAPES = ("view", "_unsafe_view", "alias", "detach", "squeeze", "unsqueeze")
# On a GPU these operators assert something about the values of their first operand.
_ASSERTING = ("_assert", "binary_cross_entropy", "bincount", "multinomial", "one_hot", "repeat_interleave")


def probe_inputs(
    inputs: Sequence[torch.Tensor], fixed: Sequence[bool], *, positive: bool, integers: bool
) -> list[torch.Tensor] | None:
    """Returns inputs of the same layouts with seeded random values, or None if there is none to replace.

    Floats are normally distributed, or with `positive`, lie between 0.1 and 1. Integers and booleans may be indices or
    offsets, so they are replaced only with `integers`, and only where all elements are equal.
    """
    generator = torch.Generator().manual_seed(0)

    def probe(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point() or tensor.is_complex():
            values = torch.empty(tensor.shape, dtype=torch.float32, device="cpu")
            drawn = values.uniform_(0.1, 1, generator=generator) if positive else values.normal_(generator=generator)
            return with_values(tensor, drawn)
        first = tensor[(0,) * tensor.dim()]
        if not integers or (tensor != first).any():
            return tensor
        value = int(first.item())
        drawn = torch.randint(
            min(value, 0), min(max(value, 1), 2**62) + 1, tensor.shape, generator=generator, device="cpu"
        )
        drawn[(0,) * tensor.dim()] = value == 0  # so that even a single element changes
        return with_values(tensor, drawn)

    probes = [x if stays or not x.numel() else probe(x) for x, stays in zip(inputs, fixed, strict=True)]
    return None if all(new is old for new, old in zip(probes, inputs, strict=True)) else probes


def with_values(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Returns a new tensor that holds `values`, with the dtype, device and strides of `tensor`."""
    made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    unbroadcast = tuple(slice(None if stride else 1) for stride in tensor.stride())
    made[unbroadcast] = values[unbroadcast].to(made)
    return made


def asserted_inputs(module: fx.GraphModule, replayed: Collection[fx.Node] = ()) -> list[bool]:
    """Says for each argument of an ATen graph whether a probe of it could fail an assertion, as a bad index does.

    On a CPU that raises an exception. On a GPU it makes the device unusable for the whole process. The results of
    the `replayed` calls do not depend on their operands.
    """
    asserted = _asserted_nodes(module, replayed)
    return [node in asserted for node in module.graph.find_nodes(op="placeholder")]


def asserted_results(module: fx.GraphModule, replayed: Collection[fx.Node]) -> set[tuple[Any, torch.dtype]]:
    """Returns the operator and the dtype of each result of the `replayed` calls of which the same holds."""
    found = set()
    for node in _asserted_nodes(module, replayed):
        call, value = node, node.meta.get("val")
        while call.target is operator.getitem:
            call = call.args[0]
        if call in replayed and torch.is_tensor(value):
            found.add((call.target, value.dtype))
    return found


def _asserted_nodes(module: fx.GraphModule, replayed: Collection[fx.Node]) -> set[fx.Node]:
    """Returns the nodes whose values could lead to a failed assertion."""
    asserted: set[fx.Node] = set()
    for node in (node for node in reversed(module.graph.nodes) if node not in replayed):
        if node in asserted or _name(node).startswith(_ASSERTING):
            asserted.update(node.all_input_nodes)
        elif hasattr(node.target, "tags") and torch.Tag.pointwise not in node.target.tags and not _embeds_input(node):
            later: list[fx.Node] = []
            fx.node.map_arg((node.args[1:], node.kwargs), later.append)
            asserted.update(x for x in later if getattr(x.meta.get("val"), "dtype", None) in (torch.int32, torch.int64))
    return asserted


def _embeds_input(node: fx.Node) -> bool:
    """Says whether the node looks an argument up in a table of several rows. Every probe of that is in range."""
    if _name(node) != "embedding":
        return False
    table, indices = node.args[:2]
    while _name(indices) in _RESHAPES:
        indices = indices.args[0]
    return indices.op == "placeholder" and len(table.meta["val"]) > 1


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]
