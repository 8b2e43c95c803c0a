"""Finds out whether the winners changed a program's results, from what it printed and from samples of its tensors.

Only what is the same in every stock run counts. That leaves out unseeded numbers, times and unwritten memory.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from farm.canonical import Json
from farm.comparison.turns import Run

_NUMBER = re.compile(r"((?<![\w.])[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|\.\d+|(?:nan|inf)\b))", re.IGNORECASE)
# Times, rates and amounts of memory are meant to change. They are known by their unit or by their label.
_SECONDS = r"(?:milli|micro|nano|[mnuµ])?(?:seconds|secs?)|[mnuµ]?s"
_UNIT = re.compile(
    rf"\s*(?:\w*\s*(?:/|per )\s*(?:s|sec|second)|(?:{_SECONDS})(?:/\w+)?|min|minutes|[kmg]i?b|\w*flops?|x)(?![a-z])",
    re.IGNORECASE,
)
_LABEL = re.compile(
    r"time(?!nt|s\b)|took|elapsed|latency|duration|speed|throughput|flop|mem(?:ory|(?![a-z]))"
    rf"|(?<![a-z'\u2019])(?:{_SECONDS}|per.second)(?![a-z])",
    re.IGNORECASE,
)
_CLOCK = re.compile(r"(?<![\d.])(?:\d{4}-\d\d-\d\d[T ])?\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?![\d.])")
_RELATIVE, _ABSOLUTE = 0.01, 1e-3  # by which printed numbers may differ, besides one unit in their last place
_STEADY = 1e-3  # by which the stock runs' numbers may differ, and still count

_Lines = dict[tuple[str, int], tuple[str, list[str]]]  # by its words and its occurrence: a line, and its numbers


@dataclass(frozen=True)
class Agreement:
    """Says whether results agreed. `detail` may quote the program's output, so it is for the terminal alone."""

    status: Literal["agree", "differ", "unknown"]
    detail: str


@dataclass(frozen=True)
class _Tensor:
    name: str
    may_be_scratch: bool  # a kernel's argument may hold partial sums, which depend on its config


def check_agreement(stock: Sequence[Run], farm: Sequence[Run]) -> Agreement:
    """Compares the results of the two sides' runs."""
    before, after = ([_parse(run.output) for run in runs] for runs in (stock, farm))
    tensors = list(_compare_tensors(stock, farm))
    problems = [_printed_difference(before, run) for run in after]
    # A race in a winner shows only in some runs. But the lines of ranks, too, come in another order now and then.
    has_ranks = any(len(entry.outputs) > 1 for entry in stock[0].timing.entries.values())
    if (problem := next(filter(None, problems), None)) and (all(problems) or not has_ranks):
        return Agreement("differ", problem)
    is_repeatable = all(_is_close_output(before[0], other) for other in before[1:] + after)
    if differing := sorted(filter(None, tensors), key=lambda each: each.may_be_scratch):
        problem = f"{differing[0].name} has other values after the first call"
        prints_results = is_repeatable and any("." in each for _, numbers in before[0].values() for each in numbers)
        if prints_results and differing[0].may_be_scratch:
            return Agreement("agree", f"what it prints, although {problem}, as a scratch buffer may")
        return Agreement("differ", problem)
    parts = ["what it prints"] if before[0] and is_repeatable else []
    if tensors:
        parts.append(f"the first outputs of {len(tensors)} of {len(stock[0].timing.entries)} kernels and graphs")
    if parts:
        return Agreement("agree", f"{' and '.join(parts)}, within rounding")
    has_results = before[0] or stock[0].timing.entries
    return Agreement("unknown", "they vary from run to run, as without a seed" if has_results else "it prints nothing")


def _parse(output: str) -> _Lines:
    lines: _Lines = {}
    seen: dict[str, int] = defaultdict(int)
    for line in filter(str.strip, output.splitlines()):
        parts = _NUMBER.split(_CLOCK.sub("#", line))
        words = " ".join("#".join(parts[::2]).split())
        numbers = [
            number
            for number, is_left_out in zip(parts[1::2], _measurements(parts[::2]), strict=True)
            if not is_left_out
        ]
        lines[words, seen[words]] = (line.strip(), numbers)
        seen[words] += 1
    return lines


def _measurements(texts: list[str]) -> Iterator[bool]:
    """Says of each number in a line whether it is a time or the like, given the texts around the numbers.

    A word between two numbers is the unit of the first or the label of the second, and never both.
    """
    label = texts[0]
    for place, after in enumerate(texts[1:], 1):
        unit = _UNIT.match(after)
        if unit and place + 1 < len(texts) and after[0].isspace():
            rest = after[unit.end() :].strip()
            if rest in (":", "=") or not (rest or _UNIT.match(texts[place + 1])):  # as in "loss 2.5 tokens/s 400"
                unit = None
        yield bool(unit or _LABEL.search(re.split("[,;|]", label)[-1]))
        label = after[unit.end() :] if unit else after


def _is_close_output(one: _Lines, other: _Lines) -> bool:
    return one.keys() == other.keys() and all(all(map(_is_close, one[key][1], other[key][1])) for key in one)


def _printed_difference(stock: list[_Lines], run: _Lines) -> str | None:
    """Describes the first line that all stock runs print alike, and that one run of farm's prints otherwise."""
    added = [key for key in run if not any(key in other for other in stock)]
    for key, (line, _) in stock[0].items():
        if not all(key in other for other in stock):
            continue
        if key not in run and added:
            return f"it prints {run[added[0]][0]!r} in place of {line!r}"
        columns = zip(*(other[key][1] for other in stock), strict=False)
        if key in run and any(map(_is_other_number, columns, run[key][1])):
            return f"it prints {run[key][0]!r} in place of {line!r}"
    return None


def _is_other_number(stock: Sequence[str], number: str) -> bool:
    """Says whether a number is not what the stock runs print. Those may differ a little, as after atomic additions."""
    values = list(map(float, stock))
    if all(map(math.isfinite, values)) and not math.isfinite(float(number)):
        return True
    is_steady = all("." in each and math.isclose(float(each), values[0], rel_tol=_STEADY) for each in stock)
    return (is_steady or len(set(stock)) == 1) and not any(_is_close(each, number) for each in stock)


def _is_close(one: str, other: str) -> bool:
    digits, _, exponent = one.lower().partition("e")
    if one == other or not ("." in one + other or exponent):
        return one == other
    last_place = float(f"1e{int(exponent or 0) - len(digits.partition('.')[2])}") if "." in digits else 0
    return math.isclose(float(one), float(other), rel_tol=_RELATIVE, abs_tol=max(_ABSOLUTE, 1.5 * last_place))


def _compare_tensors(stock: Sequence[Run], farm: Sequence[Run]) -> Iterator[_Tensor | None]:
    """Yields a tensor of each entry that differs, or None if all agree. It skips those that cannot be compared."""
    for key, entry in stock[0].timing.entries.items():
        before, after = (
            [run.timing.entries[key].outputs if key in run.timing.entries else [] for run in runs]
            for runs in (stock, farm)
        )
        if not any(entry.outputs) or not all(after) or any(_unmatched(entry.outputs, each) for each in before):
            continue
        name = next(filter(None, (_unmatched(entry.outputs, each) for each in after)), None)
        yield _Tensor(f"{name} of {entry.name}", entry.is_kernel) if name else None


def _unmatched(expected: list[Json], found: list[Json]) -> str | None:
    """Names a tensor of some process that no process of the other run has alike. Ranks come in any order."""
    for tensors in expected:
        by_process = [[name for name in tensors if not _is_alike(tensors[name], each.get(name))] for each in found]
        if names := min(by_process, key=len, default=list(tensors)):
            return names[0]
    return None


def _is_alike(expected: Json, found: Json | None) -> bool:
    if found is None or len(found["elements"]) != len(expected["elements"]):
        return False
    # A median, so that a mask's value such as -1e30 loosens nothing.
    sizes = sorted(abs(each) for each in expected["elements"] if math.isfinite(each) and each) or [0]
    relative, typical = expected["tolerance"], sizes[len(sizes) // 2]
    return all(
        math.isclose(a, b, rel_tol=relative, abs_tol=4 * relative * typical) or (math.isnan(a) and math.isnan(b))
        for a, b in zip(expected["elements"], found["elements"], strict=True)
    )
