"""Finds the least time that a captured call could take on this machine, by the roofline.

gains.py runs it as a program, which reads a list of calls from stdin and prints a list of seconds.
"""

import json
import statistics
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from farm.canonical import Json
from farm.hardware.classes import parse_class
from farm.hardware.roofline import estimated_microseconds
from farm.measure.peaks import measure_peak
from farm.records.types import Work
from farm.runtime.capture.graphs.decoding import GraphDecoder, autocast_of, empty_tensor, inputs_of
from farm.runtime.capture.graphs.sizes import evaluate


def graph_work(stored: Json, symbols: Mapping[str, int], backward: bool) -> Work:
    """Returns the arithmetic of a graph's products, and the traffic that no fusion can spare it.

    That is reading its inputs and writing its results once. It runs the graph on tensors that hold no memory.
    """
    examples = [node["example"] for node in inputs_of(stored)]
    with FakeTensorMode(allow_non_fake_inputs=True), FlopCounterMode(display=False) as counter:
        graph = GraphDecoder(symbols, folds=True).module(stored["nodes"])
        _replace_flex_attention(graph)
        inputs = [
            evaluate(x["size"], symbols)
            if "size" in x
            else empty_tensor(x, symbols).requires_grad_(x["requires_grad"]).clone()
            for x in examples
        ]
        with autocast_of(stored), torch.set_grad_enabled(stored["gradients"]):
            results = [each for each in graph(*inputs) if isinstance(each, torch.Tensor)]
        if backward:
            wanted = [each for each in inputs if getattr(each, "requires_grad", False)]
            outputs = [each for each in results if each.requires_grad]
            gradients = torch.autograd.grad(outputs, wanted, list(map(torch.ones_like, outputs)), allow_unused=True)
            results += (each for each in gradients if each is not None)
    placeholders = zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True)
    read = [value for node, value in placeholders if isinstance(value, torch.Tensor) and not _is_partly_used(node)]
    given = {each.untyped_storage()._cdata for each in inputs if isinstance(each, torch.Tensor)}
    sizes: Counter[torch.dtype] = Counter()
    for tensor in [*read, *(each for each in results if each.untyped_storage()._cdata not in given)]:
        sizes[tensor.dtype] += min(tensor.numel() * tensor.itemsize, tensor.untyped_storage().nbytes())
    return {"flops": counter.get_total_flops(), "bytes": sizes.total(), "dtype": _arithmetic_dtype(stored, sizes)}


def _replace_flex_attention(graph: torch.fx.GraphModule) -> None:
    """Leaves FlexAttention's arithmetic uncounted, since its mask decides that. PyTorch's counter cannot run it."""
    for module in (each for each in graph.modules() if isinstance(each, torch.fx.GraphModule)):
        for node in module.graph.nodes:
            if node.op == "call_function" and getattr(node.target, "__name__", "") == "flex_attention":
                node.target, node.args, node.kwargs = _attention_results, node.args[:3], {}
        module.recompile()


def _attention_results(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Returns tensors with the shapes of attention's results, which depend on all three operands."""
    rows = query.sum(-1) + key.sum() + value.sum()
    return rows.unsqueeze(-1).repeat(1, 1, 1, value.shape[-1]), rows.float(), rows.float()


def _is_partly_used(node: torch.fx.Node) -> bool:
    """Says whether an input is only indexed, as an embedding's table is."""
    names = {getattr(user.target, "__name__", user.target) for user in node.users}
    return names <= {"embedding", "embedding_bag", "getitem", "setitem", "index_select", "gather", "size"}


def _arithmetic_dtype(stored: Json, sizes: Counter[torch.dtype]) -> str:
    dtype = stored["autocast"] or str(max(sizes, key=sizes.__getitem__, default=torch.float32))
    is_tf32 = (
        dtype == "torch.float32"
        and stored["device"] == "cuda"
        and (stored["precision"] != "highest" or "conv" in json.dumps(stored["nodes"]))
    )
    return "tfloat32" if is_tf32 else dtype.removeprefix("torch.")  # cuDNN convolves in TF32 by default


def least_seconds(call: Json) -> float | None:
    """Returns the least time of a Triton launch, or a graph's mean over some sizes. None if it has no known work."""
    if "bytes" in call:
        return call["bytes"] / measure_peak("cuda", "float32")["bandwidth"]
    works = []
    with suppress(Exception):  # it needs real tensors, as for a shape that depends on the data
        works = [graph_work(call["graph"], symbols, call["backward"]) for symbols in call["sizes"]]
    if not works:
        return None
    if (hardware := parse_class(call["hardware"])).kind == "cpu":
        torch.set_num_threads(hardware.threads)
    peak = measure_peak(hardware.device, works[0]["dtype"])
    return statistics.fmean(estimated_microseconds(work, peak) for work in works) / 1e6


if __name__ == "__main__":
    print(json.dumps([call and least_seconds(call) for call in json.load(sys.stdin)]))
