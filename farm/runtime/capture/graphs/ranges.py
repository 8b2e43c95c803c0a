"""Turns the sizes of a dynamic graph's calls into an entry's `ranges` and `shapes`. It imports no framework."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from farm.canonical import Json
from farm.runtime.capture.graphs.sizes import Expression, evaluate

Sizes = tuple[int, ...]  # a value for each of a graph's symbols

MOST_SINGLE_SIZES = 8  # of a graph that has no range
_MOST_RANGES, _LARGEST = 4, (1 << 31) - 1  # what an entry allows
_MOST_LISTED, _LISTED_SHARE = 3, 0.15
_TRIED_SIZES = 200


@dataclass(frozen=True)
class SizePlan:
    """Says how a graph's symbols follow from the arguments of its entry, and what the entry asks for."""

    formulas: dict[str, Expression]  # by symbol
    bounds: dict[str, tuple[int, int]]  # by argument
    shapes: list[dict[str, int]]
    calls: Counter[Sizes]


def plan_sizes(symbols: Json, guards: Sequence[Expression], calls: Counter[Sizes]) -> list[SizePlan]:
    """Returns one plan that covers all calls or, if the graph may not run at the sizes between, one for each size.

    A plan for one size still has a range, since a dynamic graph is recognised only as a part of one.
    """
    if not symbols:
        return [SizePlan({}, {}, [], calls)]
    for in_steps in (False, True):
        plan = _plan(symbols, calls, in_steps)
        fits = len(plan.bounds) <= _MOST_RANGES and all(0 <= a <= b <= _LARGEST for a, b in plan.bounds.values())
        if fits and (len(calls) == 1 or all(hold(guards, each) for each in _symbols_within(plan))):
            return [plan]
    return [_plan(symbols, Counter({sizes: count}), False) for sizes, count in calls.most_common(MOST_SINGLE_SIZES)]


def hold(guards: Sequence[Expression], values: dict[str, int]) -> bool:
    try:
        return all(evaluate(guard, values) for guard in guards)
    except ZeroDivisionError:
        return False


def _plan(symbols: Json, calls: Counter[Sizes], in_steps: bool) -> SizePlan:
    """Makes an argument of each symbol that varies by itself. With `in_steps`, it counts in its values' divisor."""
    ordered = [sizes for sizes, _ in calls.most_common()]
    columns = dict(zip(symbols, zip(*ordered, strict=True), strict=True))
    usable = [symbol for symbol in symbols if 0 <= columns[symbol][0] <= _LARGEST]
    varying = [symbol for symbol in symbols if len(set(columns[symbol])) > 1] or usable[:1]
    formulas: dict[str, Expression] = {symbol: values[0] for symbol, values in columns.items()}
    arguments: dict[str, list[int]] = {}
    done: list[str] = []
    for symbol in sorted(varying, key=lambda symbol: not symbols[symbol]["is_size"]):
        values, is_size = columns[symbol], symbols[symbol]["is_size"]
        related = (_related(values, columns[other], formulas[other], is_size) for other in done)
        if (formula := next(filter(None, related), None)) is None:
            step = math.gcd(*values) if in_steps else 1
            name = symbols[symbol]["name"] + f"_over_{step}" * (step > 1)
            name += f"_{len(arguments)}" * (name in arguments)
            arguments[name], formula = [value // step for value in values], ["Mul", step, name]
        formulas[symbol] = formula
        done.append(symbol)
    listed = [at for at, sizes in enumerate(ordered) if calls[sizes] >= max(_LISTED_SHARE * calls.total(), 2)]
    shapes = [{name: values[at] for name, values in arguments.items()} for at in listed[:_MOST_LISTED]] or [{}]
    return SizePlan(formulas, {name: (min(values), max(values)) for name, values in arguments.items()}, shapes, calls)


def _related(values: Sequence[int], others: Sequence[int], formula: Expression, is_size: bool) -> Expression | None:
    """Returns a formula for a symbol that always differed from another by a constant, as a cache's length does.

    A stride may also be a multiple of the other.
    """
    if len(differences := {ours - theirs for ours, theirs in zip(values, others, strict=True)}) == 1:
        return ["Add", formula, differences.pop()]
    factor = max(values) // max(*others, 1)
    is_multiple = all(ours == factor * theirs for ours, theirs in zip(values, others, strict=True))
    return ["Mul", factor, formula] if is_multiple and not is_size else None


def _symbols_within(plan: SizePlan) -> Iterator[dict[str, int]]:
    """Yields the symbols' values at the corners of a plan's ranges, and at sizes that are drawn within them."""
    generator = random.Random(0)
    drawn = ([generator.randint(*ends) for ends in plan.bounds.values()] for _ in range(_TRIED_SIZES))
    for point in (*product(*plan.bounds.values()), *drawn):
        arguments = dict(zip(plan.bounds, point, strict=True))
        yield {symbol: evaluate(formula, arguments) for symbol, formula in plan.formulas.items()}
