"""Prints the figures of a comparison."""

from farm.cli.layout import console, format_microseconds, print_table, printable
from farm.comparison.report import Comparison, EntryChange
from farm.comparison.significance import Change
from farm.comparison.verdict import format_interval, format_seconds
from farm.passwords import redact

_MAX_ENTRIES = 20
_RESULTS = {"agree": "Outputs agree", "differ": "Outputs DIFFER", "unknown": "Outputs were not compared"}


def print_comparison(comparison: Comparison, stderr: bool) -> None:
    out = console(stderr)
    parts = {"steady work": comparison.steady, "start-up and exit": comparison.start_up, "whole run": comparison.whole}
    rows = [
        [name, format_seconds(change.stock), format_seconds(change.farm), *_speedup(change, comparison)]
        for name, change in parts.items()
        if change
    ]
    rows.append(["first run", *map(format_seconds, comparison.first_runs), "", "", "empty caches, timed once"])
    numbers = ["stock", "farm", "stock µs", "farm µs", "speed-up", "calls"]
    out.print()
    print_table(out, [f"{comparison.rounds} rounds", "stock", "farm", "speed-up", "interval", ""], rows, numbers)
    if entries := comparison.entries:
        headings = ["kernel or graph", "calls", "stock µs", "farm µs", "speed-up", "", "winner"]
        out.print()
        print_table(out, headings, (_entry_row(entry, comparison) for entry in entries[:_MAX_ENTRIES]), numbers)
    if entries[_MAX_ENTRIES:]:
        out.print(f"and {len(entries) - _MAX_ENTRIES} that take less time, which --json lists")
    agreement = comparison.agreement
    out.print(f"\nHits: {comparison.hits}. Misses: {comparison.misses}.")
    out.print(printable(f"{_RESULTS[agreement.status]}: {redact(agreement.detail)[:400]}."))


def _speedup(change: Change, comparison: Comparison) -> list[str]:
    finding = "faster" if change.is_gain else "slower" if change.is_loss else "within noise"
    return [f"{change.speedup:.2f}x", format_interval(change), finding if comparison.is_conclusive else ""]


def _entry_row(entry: EntryChange, comparison: Comparison) -> list[str]:
    times = [format_microseconds(seconds and seconds * 1e6) for seconds in (entry.stock, entry.farm)]
    speedup, _, finding = _speedup(entry.change, comparison) if entry.change else ("-", "", "")
    winner = "in part" if entry.is_hit and entry.is_miss else "hit" if entry.is_hit else "miss" * entry.is_miss
    return [entry.name, f"{entry.calls:,}", *times, speedup, finding, winner]
