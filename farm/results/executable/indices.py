"""Makes an executable raise IndexError for an index out of range, as PyTorch does.

A lookup's kernel reads nothing out of range, but cannot raise from a GPU or a pool's thread. So `main` checks the
indices on the host before it returns.
"""

from typing import Any, NamedTuple

import tvm_ffi
from tvm import ir, relax, tirx

from farm.compiler.graph.nodes import Node, View
from farm.compiler.graph.scalars import dtype_name

_CPU = 1  # DLPack's number for that kind of device


class IndexRange(NamedTuple):
    """Holds a lookup's indices, each of which must be at least `low` and less than `high`."""

    indices: View
    low: int
    high: int


def index_ranges(lookup: Node) -> list[IndexRange]:
    """Returns the ranges of a lookup's indices, except for those in weights, which PyTorch has seen while tracing."""
    table, *args = lookup.args
    if lookup.name == "embedding":
        ranges = [IndexRange(args[0], 0, table.shape[0])]
    elif lookup.name in ("gather", "index_select"):
        ranges = [IndexRange(args[1], 0, (table.shape or (1,))[args[0]])]
    else:
        ranges = [IndexRange(x, -extent, extent) for x, extent in zip(args[0], table.shape, strict=False) if x]
    return [x for x in ranges if not x.indices.node.static]


def emit_check(builder: relax.BlockBuilder, bounds: IndexRange, flat: Any) -> None:
    """Adds the check of one range to the function that is being written. `flat` is the whole buffer of its indices."""
    kind = relax.TensorType([bounds.indices.node.size], dtype_name(bounds.indices.dtype))
    device = [relax.prim_value(_CPU), relax.prim_value(0)]
    on_host = builder.emit(relax.Call(relax.ExternFunc("vm.builtin.to_device"), [flat, *device], ty_args=[kind]))
    builder.emit(relax.Call(builder.add_func(_check_function(bounds), "check_indices"), [on_host]))


def _check_function(bounds: IndexRange) -> tirx.PrimFunc:
    view, low, high = bounds
    buffer = tirx.decl_buffer((view.node.size,), dtype_name(view.dtype), "indices")
    axes = [
        (tirx.Var("i", "int32"), extent, step) for extent, step in zip(view.shape, view.strides, strict=True) if step
    ]
    index = buffer[sum((at * step for at, _, step in axes), view.offset)].astype("int64")
    message = ir.StringImm(f"an index is out of range: it should be from {low} to {high - 1}")
    assertion = tvm_ffi.get_global_func("tirx.AssertStmt")  # TVM's Python class passes its arguments in the wrong order
    body = assertion(tirx.And(index >= low, index < high), ir.StringImm("IndexError"), [message], None)
    for at, extent, _ in reversed(axes):
        body = tirx.For(at, 0, extent, tirx.ForKind.SERIAL, body)
    # Relax drops the call of a function that writes nothing, even if it asserts.
    body = tirx.SeqStmt([body, tirx.BufferStore(buffer, buffer[0], [0])])
    return tirx.PrimFunc([buffer], body).with_attrs({"tirx.is_host_func": True, "tirx.is_scheduled": True})
