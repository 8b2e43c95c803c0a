"""Cuts a range into parts, each with a graph that stands for the model at all of the part's sizes.

A trace holds only where its guards do. So where one fails, as for a branch on a size, the range is cut and the model is
traced again.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import sympy
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from farm.errors import InputError
from farm.results.executable.shapes import at, symbol
from farm.results.executable.tracing import TracedModel
from farm.tuners.ranges import Bounds, Sizes, typical_sizes

_MAX_TRACES, _MAX_PARTS = 24, 64
_MAX_POINTS = 1 << 22  # at which a guard is evaluated, where intervals do not decide it


class Part(NamedTuple):
    """Holds some of a range's sizes, and the graph that runs them."""

    bounds: Bounds
    model: TracedModel


def cut_range(bounds: Bounds, trace_at: Callable[[Sizes], TracedModel]) -> list[Part]:
    """Returns parts that hold each size once. Raises InputError if the guards would take too many."""
    traces: list[TracedModel] = []
    parts: list[Part] = []
    pending = [bounds]
    while pending:
        part = pending.pop()
        sizes = typical_sizes(part)
        model = next((x for x in traces if all(_holds(guard, sizes) for guard in x.extents + x.guards)), None)
        if model is None:
            traces.append(model := trace_at(sizes))
        for guard in model.extents + model.guards:
            if not _holds(guard, sizes):
                raise InputError(f"the model's graph needs {guard}, which does not follow from the ranged arguments")
            if (failing := _counterexample(guard, part)) is not None:
                pending += _halves(part, guard, sizes, sizes | failing)
                if len(traces) >= _MAX_TRACES or len(parts) + len(pending) > _MAX_PARTS:
                    raise InputError(
                        f"the model's graph depends on whether {guard}, which cuts the range into too many parts; "
                        "take that condition out of the model, or narrow the range"
                    )
                break
        else:
            parts.append(Part(part, _most_general(model, part, traces)))
    return parts


def _most_general(own: TracedModel, bounds: Bounds, traces: Sequence[TracedModel]) -> TracedModel:
    """Returns the first trace that calls the same operators as `own` within the bounds, and whose guards hold there.

    Dynamo traces an extent of 1 apart, but few models treat it differently. A graph of its own would add kernels, and
    perhaps pack the weights in another way.
    """
    fixed = {name: low for name, (low, high) in bounds.items() if low == high}
    if 0 in fixed.values():
        return own
    for other in traces[: traces.index(own)]:
        if other.operations(fixed) == own.operations(fixed):
            # A guard that fails only for want of a second element says nothing of the model's path.
            lifted = {name: (2, 2) if fixed.get(name) == 1 else ends for name, ends in bounds.items()}
            if all(_counterexample(guard, lifted) is None for guard in other.extents + other.guards):
                return other
    return own


def _holds(guard: Any, sizes: Sizes) -> bool:
    try:
        return at(guard, sizes) is sympy.true
    except ZeroDivisionError:
        return False


def _counterexample(guard: Any, bounds: Bounds) -> Sizes | None:
    """Returns values of the guard's arguments at which it fails, or None if it holds at all within the bounds."""
    used = {name: ends for name, ends in bounds.items() if symbol(name) in guard.free_symbols}
    for corner in product(*used.values()):
        if not _holds(guard, sizes := dict(zip(used, corner, strict=True))):
            return sizes
    if not used or bound_sympy(guard, {symbol(x): ValueRanges(*ends) for x, ends in used.items()}).lower is sympy.true:
        return None
    values = [range(low, high + 1) for low, high in used.values()]
    if math.prod(map(len, values)) > _MAX_POINTS:
        raise InputError(f"the model's graph needs {guard}, and the range has too many sizes to try that at each")
    holds = sympy.lambdify([symbol(name) for name in used], guard, [{"math": math}], printer=PythonPrinter)
    return next((dict(zip(used, point, strict=True)) for point in product(*values) if not holds(*point)), None)


def _halves(bounds: Bounds, guard: Any, good: Sizes, bad: Sizes) -> list[Bounds]:
    """Cuts the bounds at a place between two points where the guard starts to fail. The half that holds comes last."""
    for name in bounds:
        if not _holds(guard, good | {name: bad[name]}):
            break
        good = good | {name: bad[name]}
    inside, outside = good[name], bad[name]
    while abs(inside - outside) > 1:
        middle = (inside + outside) // 2
        inside, outside = (middle, outside) if _holds(guard, good | {name: middle}) else (inside, middle)
    (low, high), last = bounds[name], min(inside, outside)
    halves: list[Bounds] = [{**bounds, name: (low, last)}, {**bounds, name: (last + 1, high)}]
    return halves if outside < inside else halves[::-1]
