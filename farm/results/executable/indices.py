"""Makes an executable raise IndexError for an index out of range, as PyTorch does.

A lookup's kernel reads nothing out of range, but cannot raise from a GPU or a pool's thread. So `main` checks the
indices on the host before it returns.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import relax, tirx

from farm.compiler.graph.nodes import Node, View
from farm.compiler.graph.scalars import dtype_name
from farm.compiler.graph.sizes import Size, sizes_in
from farm.results.executable.expressions import assertion, host_function

_CPU = 1  # DLPack's number for that kind of device


class IndexRange(NamedTuple):
    """Holds a lookup's indices, each of which must be at least `low` and less than `high`."""

    indices: View
    low: int
    high: int


def index_ranges(lookup: Node) -> list[IndexRange]:
    """Returns the ranges of a lookup's indices, except for those that PyTorch has seen in full while tracing."""
    table, *args = lookup.args
    if lookup.name == "embedding":
        ranges = [IndexRange(args[0], 0, table.shape[0])]
    elif lookup.name in ("gather", "index_select"):
        ranges = [IndexRange(args[1], 0, (table.shape or (1,))[args[0]])]
    else:
        ranges = [IndexRange(x, -extent, extent) for x, extent in zip(args[0], table.shape, strict=False) if x]
    return [x for x in ranges if not x.indices.is_static or isinstance(x.high, Size)]


def emit_check(builder: relax.BlockBuilder, bounds: IndexRange, flat: Any, value_of: Callable[[Any], Any]) -> None:
    """Adds the check of one range to the function that is being written.

    `flat` is the whole buffer of its indices, and `value_of` gives a size in that function's variables.
    """
    view, low, high = bounds
    kind = relax.TensorType([value_of(view.node.size)], dtype_name(view.dtype))
    device = [relax.prim_value(_CPU), relax.prim_value(0)]
    on_host = builder.emit(relax.Call(relax.ExternFunc("vm.builtin.to_device"), [flat, *device], ty_args=[kind]))
    variables = {size: tirx.Var("size", "int64") for size in sizes_in((view.node.size, view.sizes, low, high))}
    function = builder.add_func(_check_function(bounds, variables), "check_indices")
    builder.emit(relax.Call(function, [*map(value_of, variables), on_host]))


def _check_function(bounds: IndexRange, variables: dict[Size, tirx.Var]) -> tirx.PrimFunc:
    """Returns the function that takes the run-time sizes and the indices."""

    def value(size: Any) -> Any:
        return variables[size] if isinstance(size, Size) else tirx.IntImm("int64", size)

    view, low, high = bounds
    buffer = tirx.decl_buffer((value(view.node.size),), dtype_name(view.dtype), "indices")
    axes = [
        (tirx.Var("i", "int64"), extent, step) for extent, step in zip(view.shape, view.strides, strict=True) if step
    ]
    index = buffer[sum((at * value(step) for at, _, step in axes), value(view.offset))].astype("int64")
    allowed = "within the tensor that it indexes" if isinstance(high, Size) else f"from {low} to {high - 1}"
    is_valid = tirx.And(index >= value(low), index < value(high))
    body = assertion(is_valid, IndexError, f"an index is out of range: it should be {allowed}")
    for at, extent, _ in reversed(axes):
        body = tirx.For(at, value(0), value(extent), tirx.ForKind.SERIAL, body)
    # Relax drops the call of a function that writes nothing, even if it asserts.
    return host_function([*variables.values(), buffer], [body, tirx.BufferStore(buffer, buffer[0], [0])])
