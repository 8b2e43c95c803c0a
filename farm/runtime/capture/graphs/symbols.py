"""Describes the symbols of a dynamic graph, for naming its ranges and for matching it with its less dynamic forms."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from farm.canonical import Json
from farm.runtime.capture.graphs.decoding import inputs_of
from farm.runtime.capture.graphs.encoding import symbol_positions
from farm.runtime.inductor.outlines import Outline


def describe_symbols(graph: GraphModule, inputs: Sequence[Any], stored: Json, outline: Outline) -> Json:
    """Returns these for each symbol:

    - "position": among the inputs;
    - "name": for the user;
    - "is_size": whether it is the size of an input tensor;
    - "index": of its number in the outline, if it has one;
    - "value": only if the graph makes no use of it, as of a slice's offset, so that any value will do.
    """
    placeholders, examples = graph.graph.find_nodes(op="placeholder"), [x["example"] for x in inputs_of(stored)]
    positions = symbol_positions(inputs)
    if not positions:
        # Tracing may have fixed every symbol. The graph still takes them, and so has to be tuned as a dynamic one.
        positions = dict([("fixed", at) for at, each in enumerate(inputs) if isinstance(each, torch.SymInt)][:1])
    indices = _outline_indices(outline, examples)
    layouts = repr([[each["shape"], each["strides"]] for each in examples if "shape" in each])
    symbols: Json = {}
    for symbol, position in sorted(positions.items(), key=lambda pair: pair[1]):
        symbols[symbol] = {
            "position": position,
            "name": _source_name(placeholders[position]) or symbol,
            "is_size": any(symbol in each.get("shape", ()) for each in examples),
            "index": indices.get(symbol),
        }
        if repr(symbol) not in layouts and not placeholders[position].users:
            symbols[symbol]["value"] = int(inputs[position].node.hint)
    return symbols


def _outline_indices(outline: Outline, examples: Sequence[Json]) -> dict[str, int]:
    """Returns where each symbol first appears among an outline's numbers. A tensor's strides follow its sizes there."""
    found = []
    for index, (position, dimension) in outline.inputs.items():
        example = examples[position]
        if dimension is None:
            found.append((example.get("size"), index))
        else:
            found.append((example["shape"][dimension], index))
            found += [(example["strides"][dimension], index + len(example["shape"]))] * (
                example["shape"][dimension] != 1
            )
    return {size: index for size, index in reversed(found) if isinstance(size, str)}


def _source_name(node: torch.fx.Node) -> str:
    """Names an integer after where the program has it: `L['batch'].tokens[0].size()[1]` gives tokens_0_dim1."""
    source = str(getattr(getattr(node, "_dynamo_source", None), "name", ""))
    source = re.sub(
        r"\.(size|stride)\(\)\[(\d+)\]", lambda found: f" 0{found[1].replace('size', 'dim')}{found[2]}", source
    )
    words = re.findall(r"\w+", source, re.ASCII)
    last = max((at for at, word in enumerate(words) if word.isidentifier()), default=len(words))
    return "_".join(words[last:]).replace("_0dim", "_dim").replace("_0stride", "_stride")
