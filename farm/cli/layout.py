"""Lays out tables that fit the terminal.

What users and kernels wrote is printed as text, never as markup or control codes.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from rich import box
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

Row = Sequence[str]

_UNLIMITED_WIDTH = 10_000
_MAX_RICH_ROWS = 300  # longer tables are printed plainly, since Rich takes a millisecond for each row
_GAP = 2
_MAX_UNWRAPPED_WIDTH, _NARROWEST_TEXT = 17, 4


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

    If it is too wide, the rows are grouped by the `sections` columns, whose values become titles above the groups. If
    it still is, its widest texts wrap.
    """
    cells = [dict(zip(headings, map(printable, row), strict=True)) for row in rows]
    headings = [name for name in headings if any(row[name] for row in cells)]
    widths = _widths([headings, *([row[name] for name in headings] for row in cells)])
    titles = [name for name in headings if name in sections and _total(widths, _GAP) > out.width]
    kept = [name for name in headings if name not in titles]
    groups = defaultdict(list)
    for row in cells:
        groups["; ".join(f"{name}: {row[name]}" for name in titles if row[name])].append([row[name] for name in kept])
    for position, (title, group) in enumerate(groups.items()):
        if titles:
            out.print(Text("\n" * bool(position) + title, style="bold"))
        _print_fitted(out, kept, group, numbers, is_plain=len(cells) > _MAX_RICH_ROWS)


def format_microseconds(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{0 if value >= 1000 else 1 if value >= 10 else 2}f}"


def format_speedup(microseconds: float | None, baseline: float | None) -> str:
    return f"{baseline / microseconds:.2f}x" if baseline and microseconds else "-"


def _widths(rows: Sequence[Row]) -> list[int]:
    return [max(map(cell_len, column)) for column in zip(*rows, strict=True)]


def _total(widths: Sequence[int], gap: int) -> int:
    return sum(widths) + gap * (len(widths) - 1)


def _print_fitted(out: Console, headings: Row, rows: Sequence[Row], numbers: Row, is_plain: bool) -> None:
    """Prints a table within the console's width, by narrowing first its gaps and then its widest columns of text."""
    widths = _widths([headings, *rows])
    gap = _GAP if _total(widths, _GAP) <= out.width else 1
    while _total(widths, gap) > out.width:
        width, widest = max((width * (headings[at] not in numbers), at) for at, width in enumerate(widths))
        if width <= _NARROWEST_TEXT:
            break
        widths[widest] -= 1
    if is_plain:
        lines = (line for row in [headings, *rows] for line in _plain_lines(out, row, widths, gap))
        return print("\n".join(lines), file=out.file)
    fitted = table(headings, rows, numbers)
    fitted.padding = (0, gap - 1, 0, 0)
    for column, width in zip(fitted.columns, widths, strict=True):
        column.max_width, column.no_wrap = width, column.header in numbers
    out.print(fitted)


def _plain_lines(out: Console, row: Row, widths: Sequence[int], gap: int) -> Iterator[str]:
    wrapped = (
        [cell] if cell_len(cell) <= width else [line.plain for line in Text(cell).wrap(out, width, overflow="fold")]
        for cell, width in zip(row, widths, strict=True)
    )
    for parts in zip_longest(*wrapped, fillvalue=""):
        yield (" " * gap).join(map(set_cell_size, parts, widths)).rstrip()
