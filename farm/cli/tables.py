"""Results for a terminal. What users and kernels wrote is printed as text, never as markup or control codes."""

import pprint
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from farm.canonical import Json
from farm.database.standings import Standing, describe_shape
from farm.hardware.roofline import share_of_roofline
from farm.runtime.folder import describe_toolchain

if TYPE_CHECKING:
    from farm.results.comparing import Change

_UNLIMITED_WIDTH = 10_000
_CANDIDATE_LINES = 200
_MOST_TABLE_ROWS = 300  # Rich takes a millisecond for each
_WINNER_NUMBERS = ["µs", "baseline µs", "speed-up", "roofline", "trials"]
_WINNER_HEADINGS = ["workload", "shape", "tuner", "hardware", *_WINNER_NUMBERS, "check", "toolchain"]


def console(stderr: bool = False) -> Console:
    """Into a pipe it folds no line, so that grep finds whole names."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _UNLIMITED_WIDTH
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], numbers: Sequence[str] = ()) -> Table:
    columns = [Column(name, justify="right" if name in numbers else "left", overflow="fold") for name in headings]
    made = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        made.add_row(*(Text(printable(cell)) for cell in row))
    return made


def winners_table(standings: Sequence[Standing]) -> Table:
    """It names toolchains only where a tuner has several on one class."""
    sections = {
        (each.record["tuner"], each.record["hardware"], describe_toolchain(each.toolchain)) for each in standings
    }
    several = len(sections) > len({section[:2] for section in sections})
    headings = _WINNER_HEADINGS if several else _WINNER_HEADINGS[:-1]
    return table(headings, (row[: len(headings)] for row in _winner_rows(standings)), _WINNER_NUMBERS)


def print_winners(standings: Sequence[Standing]) -> None:
    if len(standings) <= _MOST_TABLE_ROWS:
        return console().print(winners_table(standings))
    rows = [_WINNER_HEADINGS, *([printable(cell) for cell in row] for row in _winner_rows(standings))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def changes_table(changes: Iterable["Change"]) -> Table:
    numbers = ["old µs", "new µs", "change"]
    rows = []
    for change in changes:
        old, new = change.old_microseconds, change.new_microseconds
        times = [format_microseconds(old), format_microseconds(new), f"{new / old - 1:+.1%}" if old and new else "-"]
        rows.append([change.workload, describe_shape(change.shape), change.hardware, *times, change.verdict])
    return table(["workload", "shape", "hardware", *numbers, "verdict"], rows, numbers)


def print_explanation(found: Json) -> None:
    out, best = console(), found["microseconds"]
    verdict = "provisional: its best trial, with no final" if found["provisional"] else "won the newest final"
    key = found["workload_key"][:12]
    facts = {
        "workload": f"{found['workload']} {describe_shape(found['shape'])} ({found['tuner']}, key {key})",
        "hardware": f"{found['hardware']}, with {describe_toolchain(found['toolchain'])}",
        "standing": f"{verdict}; record {found['record']}",
        "when": f"{found['time']}, in the campaign {found['campaign']}",
        "where": f"{found['node']}, {found['device']}, with {found['cache']} caches",
        "check": f"{found['check']}; inputs: {found['checked_inputs']}",
        "trials": ", ".join(f"{count} {outcome}" for outcome, count in found["outcomes"].items()) or "none",
    }
    for name, fact in facts.items():
        out.print(f"{name:9} {printable(fact)}", soft_wrap=True)
    timed = [(each["key"][:12] + " (stock)" * bool(each["stock"]), each) for each in found["ranking"]]
    timed += [(f"baseline: {found['baseline']['name']}", found["baseline"])] if found["baseline"] else []
    rows = [
        [
            name,
            format_microseconds(each["microseconds"]),
            f"{each['microseconds'] / best - 1:+.1%}",
            _spread(each["samples"]),
        ]
        for name, each in timed
    ]
    out.print(Text(), table(["candidate", "µs", "behind", "samples"], rows, ["µs", "behind"]), Text())
    for line in pprint.pformat(found["candidate"], width=120).splitlines()[:_CANDIDATE_LINES]:
        out.print(line, soft_wrap=True)
    out.print()


def _winner_rows(standings: Sequence[Standing]) -> Iterable[list[str]]:
    """Workloads that share a name and a shape, as one op in two dtypes, also show the start of their keys."""
    rows, keys = list(map(_winner_row, standings)), defaultdict(set)
    for row, standing in zip(rows, standings, strict=True):
        keys[tuple(row[:4])].add(standing.record["workload"])
    for row, standing in zip(rows, standings, strict=True):
        yield [f"{row[0]} ({standing.record['workload'][:8]})", *row[1:]] if len(keys[tuple(row[:4])]) > 1 else row


def _winner_row(standing: Standing) -> list[str]:
    record, microseconds = standing.record, standing.best["microseconds"]
    baseline = standing.winner.baseline_microseconds if standing.winner else None
    return [
        record["name"],
        describe_shape(record["shape"]),
        record["tuner"],
        record["hardware"],
        format_microseconds(microseconds),
        format_microseconds(baseline),
        f"{baseline / microseconds:.2f}x" if baseline else "-",
        f"{share:.0%}" if (share := share_of_roofline(record, microseconds)) else "-",
        str(standing.trials),
        record["check"]["kind"] + ("" if standing.winner else ", provisional"),
        describe_toolchain(standing.toolchain),
    ]


def format_microseconds(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{0 if value >= 1000 else 1 if value >= 10 else 2}f}"


def _spread(samples: list[float]) -> str:
    return (
        f"{len(samples)}, from {format_microseconds(min(samples))} to {format_microseconds(max(samples))}"
        if samples
        else "-"
    )
