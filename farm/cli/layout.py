"""Tables that fit the terminal. What users and kernels wrote is printed as text, never as markup or control codes."""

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
_MOST_RICH_ROWS = 300  # Rich takes a millisecond for each
_GAP = 2
_WIDEST_UNBROKEN = 17


def console(stderr: bool = False) -> Console:
    """Into a pipe it folds no line, so that grep finds whole names."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _UNLIMITED_WIDTH
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def table(headings: Row, rows: Sequence[Row], numbers: Row = (), folds: bool = True) -> Table:
    """Only columns of long texts give way: they fold, or else are cut short so that each row takes one line."""
    columns = [
        Column(name, justify="right" if name in numbers else "left", no_wrap=width <= _WIDEST_UNBROKEN, overflow="fold")
        for name, width in zip(headings, _widths([headings, *rows]), strict=True)
    ]
    made = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, _GAP - 1, 0, 0))
    for row in rows:
        made.add_row(
            *(Text(printable(cell), no_wrap=not folds, overflow=None if folds else "ellipsis") for cell in row)
        )
    return made


def print_table(out: Console, headings: Row, rows: Iterable[Row], numbers: Row = (), sections: Row = ()) -> None:
    """Leaves empty columns out. Where the rest is too wide, the `sections` columns become titles above their rows."""
    cells = [dict(zip(headings, map(printable, row), strict=True)) for row in rows]
    headings = [name for name in headings if any(row[name] for row in cells)]
    whole = [[row[name] for name in headings] for row in cells]
    widths = _widths([headings, *whole])
    if len(whole) > _MOST_RICH_ROWS:
        lines = ((" " * _GAP).join(map(str.ljust, row, widths)).rstrip() for row in [headings, *whole])
        return print("\n".join(lines), file=out.file)
    titles = [name for name in headings if name in sections]
    if not titles or sum(widths) + _GAP * len(widths) <= out.width:
        return out.print(table(headings, whole, numbers))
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
