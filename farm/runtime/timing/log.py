"""Writes and reads the log of a timed program. Each process has two files, which are whole even if it is killed.

NAME.events has a line of JSON for each thing that happens once. NAME.counters is mapped into memory, since it changes
at every call. Times are those of `time.monotonic`, which all processes of a machine share.
"""

import json
import mmap
import os
import secrets
from array import array
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from farm.canonical import Json

BACKWARD = " backward"  # follows a graph's key in that of its backward graph

# The counters are doubles: the last moment at which the process was at work, and then three for each entry.
LAST_SEEN = 0
CALLS, STEADY_CALLS_TIMED, SECONDS = range(3)
_PER_ENTRY, _MAX_ENTRIES = 3, 1 << 15

Interval = tuple[float, float]


class ProcessLog:
    """Writes the two files of one process."""

    def __init__(self, folder: Path) -> None:
        name = f"{os.getpid()}-{secrets.token_hex(4)}"
        with (folder / f"{name}.counters").open("w+b") as file:
            file.truncate(8 * (1 + _PER_ENTRY * (_MAX_ENTRIES + 1)))
            self.counters = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self._events = folder / f"{name}.events"
        self._entries = 0

    def add_entry(self, key: str, name: str, is_tunable: bool, is_kernel: bool) -> int:
        """Returns the position of a new entry's counters. Entries past the limit share some that nobody reads."""
        position = 1 + _PER_ENTRY * self._entries
        if self._entries < _MAX_ENTRIES:
            self._entries += 1
            described = {"name": name, "is_tunable": is_tunable, "is_kernel": is_kernel}
            self.write({"entry": key, "described": described, "position": position})
        return position

    def write(self, event: Json) -> None:
        with suppress(OSError), self._events.open("a") as file:  # a process may outlive the run and its folder
            file.write(json.dumps(event) + "\n")


@dataclass
class EntryTiming:
    """Describes the calls of one Triton task or one compiled graph, in all the processes of a run."""

    name: str
    is_tunable: bool  # whether it is a miss if it has no winner
    calls: int = 0
    timed_calls: float = 0.0  # the steady calls that `seconds` stands for
    seconds: float = 0.0
    lookups: set[bool] = field(default_factory=set)  # for each look-up in a pulled folder, whether it found a winner
    outputs: list[Json] = field(default_factory=list)  # a sample of each tensor after each process's first call
    is_kernel: bool = False  # whether it is a Triton task, whose outputs are all of its arguments

    @property
    def seconds_per_call(self) -> float | None:
        return self.seconds / self.timed_calls if self.timed_calls else None


@dataclass(frozen=True)
class RunTiming:
    """Describes one run of a program.

    Steady time goes from the first call to the program's end, less the moments at which any process was compiling,
    autotuning or making an entry's first call. It is 0 if no entry was called again.
    """

    steady_seconds: float
    entries: dict[str, EntryTiming]
    process_seconds: float = 0.0  # the sum of each process's own steady time, of which the entries' are parts


def read_timing(folder: Path) -> RunTiming:
    """Reads and merges the logs of all the processes of a run."""
    entries: dict[str, EntryTiming] = {}
    working: list[Interval] = []
    starting: list[Interval] = []
    process_seconds = 0.0
    for file in folder.glob("*.events"):
        counters = array("d", file.with_suffix(".counters").read_bytes())
        events = [json.loads(line) for line in file.read_text().splitlines(keepends=True) if line.endswith("\n")]
        for event in events:
            _add_event(event, counters, entries)
        starts = [(event["start"], event["end"]) for event in events if "start" in event]
        works = [(event["first_call"], counters[LAST_SEEN]) for event in events if "first_call" in event]
        process_seconds += _covered([*works, *starts]) - _covered(starts)
        starting += starts
        working += works
    has_steady_calls = any(entry.timed_calls for entry in entries.values())
    steady = _covered([*working, *starting]) - _covered(starting) if has_steady_calls else 0.0
    return RunTiming(steady, {key: entry for key, entry in entries.items() if entry.calls}, process_seconds)


def _add_event(event: Json, counters: "array[float]", entries: dict[str, EntryTiming]) -> None:
    if "entry" in event:
        entry = entries.setdefault(event["entry"], EntryTiming(**event["described"]))
        entry.calls += int(counters[event["position"] + CALLS])
        entry.timed_calls += counters[event["position"] + STEADY_CALLS_TIMED]
        entry.seconds += counters[event["position"] + SECONDS]
    elif owner := entries.get(event.get("of", "")):
        if "is_hit" in event:
            owner.lookups.add(event["is_hit"])
        else:
            owner.outputs.append(event["outputs"])


def _covered(intervals: Iterable[Interval]) -> float:
    """Returns the length of the union of the intervals."""
    total, reached = 0.0, 0.0
    for start, end in sorted(intervals):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
