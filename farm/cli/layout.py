"""Lays out tables that fit the terminal.

What users and kernels wrote is printed as text, never as markup or control codes.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

Row = Sequence[str]

_UNLIMITED_WIDTH = 10_000
_MAX_RICH_ROWS = 300  # longer tables are printed plainly, since Rich takes a millisecond for each row
_GAP = 2
_MAX_UNWRAPPED_WIDTH = 17


def console(stderr: bool = False) -> Console:
    """Returns a Rich console. In a pipe it wraps no line, so that grep finds whole names."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _UNLIMITED_WIDTH
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def printable(text: str) -> str:
    """Returns the text with its control codes and other unprintable characters escaped."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def table(headings: Row, rows: Sequence[Row], numbers: Row = (), folds: bool = True) -> Table:
    """Builds a table, with the `numbers` columns aligned to the right.

    Only columns of long texts shrink to fit. They wrap or, without `folds`, are cut so that each row takes one line.
    """
    columns = [
        Column(
            name, justify="right" if name in numbers else "left", no_wrap=width <= _MAX_UNWRAPPED_WIDTH, overflow="fold"
        )
        for name, width in zip(headings, _widths([headings, *rows]), strict=True)
    ]
    result = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, _GAP - 1, 0, 0))
    for row in rows:
        result.add_row(
            *(Text(printable(cell), no_wrap=not folds, overflow=None if folds else "ellipsis") for cell in row)
        )
    return result


def print_table(out: Console, headings: Row, rows: Iterable[Row], numbers: Row = (), sections: Row = ()) -> None:
    """Prints a table without its empty columns.

    If it is too wide, the rows are grouped by the `sections` columns, whose values become titles above the groups.
    """
    cells = [dict(zip(headings, map(printable, row), strict=True)) for row in rows]
    headings = [name for name in headings if any(row[name] for row in cells)]
    full_rows = [[row[name] for name in headings] for row in cells]
    widths = _widths([headings, *full_rows])
    if len(full_rows) > _MAX_RICH_ROWS:
        lines = ((" " * _GAP).join(map(str.ljust, row, widths)).rstrip() for row in [headings, *full_rows])
        return print("\n".join(lines), file=out.file)
    titles = [name for name in headings if name in sections]
    if not titles or sum(widths) + _GAP * len(widths) <= out.width:
        return out.print(table(headings, full_rows, numbers))
    kept = [name for name in headings if name not in titles]
    groups = defaultdict(list)
    for row in cells:
        groups["; ".join(f"{name}: {row[name]}" for name in titles if row[name])].append([row[name] for name in kept])
    for position, (title, group) in enumerate(groups.items()):
        out.print(Text("\n" * bool(position) + title, style="bold"), table(kept, group, numbers))


def format_microseconds(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{0 if value >= 1000 else 1 if value >= 10 else 2}f}"


def format_speedup(microseconds: float | None, baseline: float | None) -> str:
    return f"{baseline / microseconds:.2f}x" if baseline and microseconds else "-"


def _widths(rows: Sequence[Row]) -> list[int]:
    return [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
