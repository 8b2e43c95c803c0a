"""Plans, winners and their differences, for a terminal."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.text import Text

from farm.canonical import Json
from farm.cli.layout import console, format_microseconds, format_speedup, print_table, printable, table
from farm.records.labels import describe_candidate, describe_options, describe_shape, label
from farm.runtime.folder import describe_toolchain

if TYPE_CHECKING:
    from farm.results.comparing import Change

_CANDIDATE_LINES = 200
_MOST_NAMES = 3


def print_plan(work: Iterable[Json]) -> None:
    rows = [
        [
            each["workload"],
            describe_options(each["options"]),
            describe_shape(each["shape"]),
            each["tuner"],
            ", ".join(each["hardware"]) or "all present",
            ", ".join(map(str, each["threads"])),
            ", ".join(f"{amount:g} {unit}" for unit, amount in each["budget"].items()) or "default",
            ", ".join(each["tuned_on"]) or "-",
        ]
        for each in work
    ]
    headings = ["workload", "dtype", "shape", "tuner", "hardware", "threads", "budget", "tuned on"]
    print_table(console(), headings, rows, sections=["tuner", "hardware", "threads", "budget"])


def print_winners(winners: Sequence[Json]) -> None:
    """It names toolchains only where a tuner has several on one class, and keys only where rows would look alike."""
    toolchains, keys = defaultdict(set), defaultdict(set)
    looks = [(_names(each), describe_options(each["options"]), describe_shape(each["shape"])) for each in winners]
    for each, look in zip(winners, looks, strict=True):
        toolchains[each["tuner"], each["hardware"]].add(describe_toolchain(each["toolchain"]))
        keys[look, each["tuner"], each["hardware"]].add(each["workload_key"])
    several = any(len(names) > 1 for names in toolchains.values())
    rows = [
        [
            *look,
            each["workload_key"][:8] if len(keys[look, each["tuner"], each["hardware"]]) > 1 else "",
            each["tuner"],
            each["hardware"],
            format_microseconds(each["microseconds"]),
            format_microseconds(each["baseline_microseconds"]),
            format_speedup(each["microseconds"], each["baseline_microseconds"]),
            f"{each['roofline']:.0%}" if each["roofline"] else "",
            str(each["trials"]),
            each["check"] + ", provisional" * each["provisional"],
            describe_toolchain(each["toolchain"]) if several else "",
        ]
        for each, look in zip(winners, looks, strict=True)
    ]
    numbers = ["µs", "baseline", "speed-up", "roof", "trials"]
    headings = ["workload", "dtype", "shape", "key", "tuner", "hardware", *numbers, "check", "toolchain"]
    print_table(console(), headings, rows, numbers, sections=["tuner", "hardware", "check", "toolchain"])


def print_changes(changes: Iterable["Change"]) -> None:
    rows = []
    for change in changes:
        old, new = change.old_microseconds, change.new_microseconds
        times = [format_microseconds(old), format_microseconds(new), f"{new / old - 1:+.1%}" if old and new else "-"]
        task = [change.workload, describe_options(change.options), describe_shape(change.shape), change.hardware]
        rows.append([*task, *times, change.verdict])
    numbers = ["old µs", "new µs", "change"]
    print_table(console(), ["workload", "dtype", "shape", "hardware", *numbers, "verdict"], rows, numbers, ["hardware"])


def print_explanation(found: Json) -> None:
    out, best = console(), found["microseconds"]
    verdict = "provisional: its best trial, with no final" if found["provisional"] else "won the newest final"
    workload = label(found["workload"], found["shape"], found["options"])
    facts = {
        "workload": f"{workload} ({found['tuner']}, key {found['workload_key'][:12]})",
        "also": ", ".join(found["aliases"]),
        "hardware": f"{found['hardware']}, with {describe_toolchain(found['toolchain'])}",
        "standing": f"{verdict}; record {found['record']}",
        "when": f"{found['time']}, in the campaign {found['campaign']}",
        "where": f"{found['node']}, {found['device']}, with {found['cache']} caches",
        "check": f"{found['check']}; inputs: {found['checked_inputs']}",
        "trials": ", ".join(f"{count} {outcome}" for outcome, count in found["outcomes"].items()) or "none",
    }
    for name, fact in facts.items():
        if fact:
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
    lines = describe_candidate(found["candidate"]).splitlines()
    for line in lines[:_CANDIDATE_LINES] + ["... (--json has the rest)"] * (len(lines) > _CANDIDATE_LINES):
        out.print(printable(line), soft_wrap=True)
    out.print()


def _names(winner: Json) -> str:
    names = [winner["workload"], *winner["aliases"]]
    return ", ".join(names[:_MOST_NAMES] + ["..."] * (len(names) > _MOST_NAMES))


def _spread(samples: list[float]) -> str:
    if not samples:
        return "-"
    return f"{len(samples)}, from {format_microseconds(min(samples))} to {format_microseconds(max(samples))}"
