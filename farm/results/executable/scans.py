"""Writes a cumulative sum as a TVM function.

The backend leaves a long one, or one of run-time sizes, to PyTorch, which an executable does not have. Models of text
use one to number their tokens, or to tell packed sequences apart.
"""

import math
from typing import Any

import torch
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from farm.compiler.graph.nodes import Node, View, inverse
from farm.compiler.graph.scalars import dtype_name, working_dtype
from farm.compiler.graph.sizes import Size, sizes_in
from farm.compiler.templates.register_tile import when

CUMSUM = "aten.cumsum.default"
_THREADS = 64  # in a block of a GPU


def is_scan(node: Node) -> bool:
    """Says whether the node is a cumulative sum of real numbers along an axis."""
    is_real = node.dtype is not None and node.dtype != torch.bool and not node.dtype.is_complex
    return node.name == CUMSUM and bool(node.shape) and is_real


def scan_function(node: Node, source: View, device: str) -> tuple[tirx.PrimFunc, list[Size]]:
    """Returns the function, and the run-time sizes that it takes before the flat buffers of `source` and the result."""
    result = node.whole.permute(inverse(node.order)) if node.order else node.whole
    variables = {
        x: tirx.Var("size", "int64") for x in sizes_in((source.node.size, source.sizes, node.size, result.sizes))
    }

    def value(size: Any) -> Any:
        return variables[size] if isinstance(size, Size) else tirx.IntImm("int64", size)

    axis = node.args[1] % len(result.shape)
    others = [n for n in range(len(result.shape)) if n != axis]
    given, out = (tirx.decl_buffer((value(x.node.size),), dtype_name(x.dtype), "flat") for x in (source, result))
    working = working_dtype(node.dtype)
    wide = "float64" if node.dtype == torch.float32 else working  # as in PyTorch on a CPU

    def write_row(row: Any) -> None:
        index = {}
        for other in reversed(others):
            row, index[other] = row // value(result.shape[other]), row % value(result.shape[other])
        total = T.alloc_buffer((1,), wide, scope="local")
        T.buffer_store(total, tirx.const(0, wide), [0])
        with T.serial(value(result.shape[axis])) as index[axis]:
            read, written = (
                sum((at * value(x.strides[n]) for n, at in index.items()), value(x.offset)) for x in (source, result)
            )
            T.buffer_store(total, total[0] + given[read].astype(working).astype(wide), [0])
            T.buffer_store(out, total[0].astype(working).astype(dtype_name(node.dtype)), [written])

    rows = math.prod((value(result.shape[n]) for n in others), start=value(1))
    with IRBuilder() as builder:
        if device == "cpu":
            with T.serial(rows) as row:
                write_row(row)
        else:
            blocks = T.thread_binding((rows + _THREADS - 1) // _THREADS, thread="blockIdx.x")
            with blocks as block, T.thread_binding(value(_THREADS), thread="threadIdx.x") as thread:  # noqa: SIM117
                with when(block * _THREADS + thread < rows):
                    write_row(block * _THREADS + thread)
    func = tirx.PrimFunc([*variables.values(), given, out], builder.get())
    return func.with_attrs({"tirx.noalias": True, "s_tir": True}), list(variables)
