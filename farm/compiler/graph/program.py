"""Runs the import and fusion passes, and holds their result."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import fx

from farm.canonical import Json, digest
from farm.compiler.graph.aten_rules import Attention
from farm.compiler.graph.fusion import fuse, with_gated_pairs
from farm.compiler.graph.head_layout import with_heads_major
from farm.compiler.graph.importer import ImportedGraph, import_graph
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.merging import merge_products
from farm.compiler.graph.nodes import Node, View, ancestry
from farm.compiler.graph.quantising import with_quantising_joined
from farm.compiler.graph.streamed import is_streamed
from farm.hardware.classes import HardwareClass
from farm.hardware.cpu import cpu_class

# A model is known by the program that these options of `lower` give, whichever options it is then run with.
IDENTIFYING_WAY: dict[str, Any] = {"attention": None, "merges": False}


@dataclass(frozen=True, eq=False)
class Program:
    """Holds a lowered graph as the steps of one call, in the order in which they run."""

    graph: ImportedGraph
    steps: list[FusedKernel | Node]  # a bare node runs in PyTorch; static nodes run ahead of time and are not steps
    device: str  # the kind of device that it is lowered for

    @property
    def kernels(self) -> list[FusedKernel]:
        return [step for step in self.steps if isinstance(step, FusedKernel)]

    @property
    def tunable(self) -> list[FusedKernel]:
        """Returns the kernels that tuning could speed up, once for each call of them."""
        return [x for x in self.kernels if x.is_tunable and not (self.device == "cuda" and is_streamed(x))]

    @property
    def unsupported(self) -> list[str]:
        """Returns the names of the operators that run in PyTorch because they have no TVM form."""
        return sorted({name for node, name in self.graph.unsupported.items() if node in self.steps})

    @cached_property
    def key(self) -> str:
        """Returns a digest of all that the program computes, and of how, except for the values of its tensors.

        A campaign's check of a whole model is stored under it.
        """
        results = [view.node for view in self.graph.outputs if isinstance(view, View)]
        numbers = {node: n for n, node in enumerate(ancestry([*results, *self.graph.effects]))}

        def described(value: Any) -> Any:
            if isinstance(value, View):
                return {"node": numbers[value.node], "view": described((value.shape, value.strides, value.offset))}
            if isinstance(value, list | tuple):
                return [described(item) for item in value]
            return value.type if isinstance(value, torch.device) else repr(value)

        nodes = [
            (
                x.kind,
                x.kind != "input" and x.name,
                x.args,
                sorted(x.kwargs.items()),
                x.shape,
                x.dtype,
                x.order,
                x.static,
            )
            for x in numbers
        ]
        return digest([self.timing_key, described(nodes), described(self.graph.outputs)])

    @cached_property
    def timing_key(self) -> str:
        """Returns a digest of the steps, which tells programs apart well enough to say which a timing belongs to.

        It ignores how the steps are ordered and connected. Model winners are stored under it, so it must not change.
        """
        own = [step for step in self.steps if isinstance(step, FusedKernel) or step.name not in ("input", "alias")]
        return digest(sorted(x.key if isinstance(x, FusedKernel) else f"{x.name}{x.shape}{x.dtype}" for x in own))


def lower(
    module: fx.GraphModule,
    weights: Sequence[bool],
    *,
    attention: Attention | None = "fused",
    merges: bool = True,
    heads_major: bool = False,
    channels_last: bool = False,
    device: str | None = None,
    standalone: bool = False,
    hardware: HardwareClass | None = None,
) -> Program:
    """Lowers `module`, a functional ATen graph. `weights` says which of its arguments seldom change.

    `attention` says where attention runs, and `merges` whether dense layers with one input become one. With
    `heads_major`, a CPU's dense layers store attention's operands head by head. With `channels_last`, PyTorch's
    operators on images take and give them as our kernels store them. The defaults are what serves untuned.

    `device` is the kind to lower for, by default that of the graph's tensors. A `standalone` program's outputs are
    contiguous, and not laid out as in eager mode. `hardware` is the class that will run it, if that is not this
    machine's.
    """
    graph = import_graph(module, weights, device, attention, standalone, channels_last)
    outputs = [view.node for view in graph.outputs if isinstance(view, View)]
    live = set(ancestry([*outputs, *graph.effects]))
    nodes = [node for node in graph.nodes if node in live and not node.static and node.kind != "input"]
    device = device or graph.device.type
    steps = fuse(merge_products(nodes, set(outputs), device) if merges else nodes, set(outputs))
    if merges and device == "cuda":
        steps = with_gated_pairs(steps, set(outputs))
    if device == "cpu":
        steps = with_heads_major(steps, set(outputs)) if heads_major else steps
        steps = with_quantising_joined(steps, set(outputs))
    splits = device == "cpu" and may_split_float32(hardware)
    return Program(graph, list(map(_split, steps)) if splits else steps, device)


def way_of(candidate: Json) -> dict[str, Any]:
    """Returns the options of `lower` for a whole model's candidate. A choice that it does not name is off."""
    choices = {name: candidate.get(name, False) for name in ("merges", "heads_major", "channels_last")}
    return {"attention": candidate["attention"], **choices}


def may_split_float32(hardware: HardwareClass | None = None) -> bool:
    """Says whether the program has allowed float32 products to lose bits, and the class, or else this CPU, has AMX.

    `torch.set_float32_matmul_precision("high")` allows it. The settings for CUDA alone do not.
    """
    is_allowed = torch.backends.mkldnn.matmul.fp32_precision in ("tf32", "bf16")
    return is_allowed and "amx" in (hardware or cpu_class()).features


def _split(step: FusedKernel | Node) -> FusedKernel | Node:
    """Lets a float32 product be split, except Winograd's, whose transforms would magnify the error."""
    nodes = step.nodes if isinstance(step, FusedKernel) else ()
    operands = next((node.args[:2] for node in nodes if node.name in ("matmul", "conv")), ())
    splits = operands and all(x.dtype == torch.float32 and x.node.name != "winograd_input" for x in operands)
    return FusedKernel(nodes, splits_float32=True) if splits else step
