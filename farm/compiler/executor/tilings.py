"""Names the dense layers whose tilings are tuned for a range, and runs one with the tiling for each call's rows."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from farm.canonical import Json
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.nodes import Node
from farm.compiler.graph.scalars import dtype_name
from farm.compiler.graph.sizes import Size, Symbol, resolved
from farm.compiler.templates.matrices import Matrices, matrices_of
from farm.compiler.tir.build import BuiltFunction


def layer_of(kernel: FusedKernel) -> Json | None:
    """Returns what a dense kernel's tilings are stored under, which is alike for any rows and any epilogue."""
    if not (dense := _dense(kernel)):
        return None
    layer = {"depth": dense.depth, "columns": dense.columns, "dtype": dtype_name(dense.right.dtype)}
    layer |= {"input_dtype": dtype_name(dense.left.dtype)} if dense.left.dtype != dense.right.dtype else {}
    return layer | ({"splits_float32": True} if kernel.splits_float32 else {})


def layer_kernel(layer: Json) -> FusedKernel:
    """Returns the layer's product alone, for any number of rows."""
    rows: Any = Size.of(Symbol("rows"))
    dtype = getattr(torch, layer.get("input_dtype") or layer["dtype"])
    left = Node("input", "input", (), (rows, layer["depth"]), dtype)
    weight = Node("input", "input", (), (layer["columns"], layer["depth"]), getattr(torch, layer["dtype"]), static=True)
    args = (left.whole, weight.whole.permute((1, 0)), None, (0, 1))
    product = Node(
        "anchor", "matmul", args, (rows, layer["columns"]), dtype if dtype.is_floating_point else torch.int32
    )
    return FusedKernel((product,), splits_float32=layer.get("splits_float32", False)).generic


def rows_of(kernel: FusedKernel) -> Any:
    """Returns a dense kernel's rows, as an int or a `Size`."""
    dense = _dense(kernel)
    assert dense
    return dense.rows


def _dense(kernel: FusedKernel) -> Matrices | None:
    """Returns the kernel's product if that is one matrix times a plain weight, and is not summed in 64 bits."""
    found = matrices_of(kernel)
    is_dense = found and found.has_weight and found.node.name == "matmul" and tuple(found.node.args[3]) == (0, 1)
    return found if found and is_dense and not found.dequantization and found.left.dtype in _INPUT_DTYPES else None


_INPUT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.uint8)


@dataclass(frozen=True, kw_only=True)
class BuiltByRows(BuiltFunction):
    """Holds several builds of one dense kernel, which pack its weight alike. The inherited fields are the first's."""

    rows: Any  # in the kernel's own variables
    variables: Sequence[str]
    cuts: Sequence[int]  # the most rows that each build but the last takes
    builds: Sequence[BuiltFunction]

    @staticmethod
    def join(kernel: FusedKernel, cuts: Sequence[int], builds: Sequence[BuiltFunction]) -> BuiltFunction:
        if len(builds) == 1:
            return builds[0]
        if len({packer.key for build in builds for packer in build.packers.values()}) > 1:
            raise ValueError("its tilings pack the weight in different ways")
        rows, variables = rows_of(kernel.generic), [f"n{n}" for n in range(len(kernel.variables))]
        return BuiltByRows(
            builds[0].module, builds[0].packers, rows=rows, variables=variables, cuts=cuts, builds=builds
        )

    @cached_property
    def main(self) -> Callable[..., None]:
        functions, rows, variables, cuts = [x.main for x in self.builds], self.rows, self.variables, self.cuts

        def run(*arguments: Any) -> None:
            count = resolved(rows, dict(zip(variables, arguments, strict=False)))
            functions[bisect_left(cuts, count)](*arguments)

        return run
