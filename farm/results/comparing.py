"""Finds what changed between two sets of winners, for `farm diff`."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from farm.canonical import Json
from farm.database.store import open_store
from farm.database.task_results import Selection
from farm.errors import InputError
from farm.records.labels import describe_shape, options_of
from farm.records.types import Toolchain
from farm.results.pulling import pulled_winner
from farm.results.toolchains import WantedToolchain
from farm.runtime.folder import PulledFolder, PulledWinner, describe_toolchain

ChangeKind = Literal["slower", "lost", "faster", "new", "changed", "same"]  # changed: another candidate, as fast
WinnerSet = dict[tuple[str, str], tuple[Toolchain, PulledWinner]]  # by class and workload key


@dataclass(frozen=True)
class Change:
    """Describes how one task's winner differs between two sets. Its fields are those of `farm diff --json`."""

    workload: str
    tuner: str
    hardware: str
    shape: Json
    verdict: ChangeKind
    old_microseconds: float | None
    new_microseconds: float | None
    options: Json

    @property
    def is_regression(self) -> bool:
        return self.verdict in ("slower", "lost")


def read_winner_set(text: str, database: str | None) -> WinnerSet:
    """Reads the winners of a pulled folder or, given NAME=VERSION, those of that toolchain in the database."""
    if "=" not in text or Path(text).exists():
        return {
            (section.hardware.name, winner.workload["key"]): (section.toolchain, winner)
            for section in PulledFolder(text).sections()
            for winner in section.winners
        }
    wanted, store = WantedToolchain.parse([text]), open_store(database)
    groups = defaultdict(list)
    won = [result for result in store.winners(Selection()) if result.winner]
    for result in won:
        groups[result.record["hardware"], result.record["tuner"]].append(result)
    chosen = [result for group in groups.values() for result in wanted.choose(group, None)]
    workloads = store.workloads(result.record["workload"] for result in chosen)
    winners: WinnerSet = {}
    for result in chosen:
        key = result.record["workload"]
        if key in workloads and (winner := pulled_winner(result, workloads[key])):
            winners[result.record["hardware"], key] = (result.toolchain, winner)
    if not winners:
        toolchains = "; ".join(sorted({describe_toolchain(result.toolchain) for result in won})) or "none"
        raise InputError(f"{store.name} has no winners for {text}. Its toolchains: {toolchains}")
    return winners


def compare(old: WinnerSet, new: WinnerSet, threshold: float) -> list[Change]:
    """Returns a Change for every task in either set.

    A time counts as different if it moved by more than `threshold`, a fraction, and by more than its noise.
    """
    changes = []
    for key in sorted(old.keys() | new.keys()):
        workload = (new.get(key) or old[key])[1].workload
        times = [winners[key][1].microseconds if key in winners else None for winners in (old, new)]
        kind = "new" if key not in old else "lost" if key not in new else _classify(old[key], new[key], threshold)
        task = (workload["name"], workload["tuner"], key[0], workload["shape"])
        changes.append(Change(*task, kind, times[0], times[1], options_of(workload)))
    return sorted(changes, key=lambda change: (change.hardware, change.workload, describe_shape(change.shape)))


def _classify(old: tuple[Toolchain, PulledWinner], new: tuple[Toolchain, PulledWinner], threshold: float) -> ChangeKind:
    (old_toolchain, before), (new_toolchain, after) = old, new
    if (old_toolchain, before.candidate) == (new_toolchain, after.candidate):
        return "same"  # the same code, whatever two finals measured
    log_ratio = math.log(after.microseconds / before.microseconds)
    if abs(log_ratio) <= max(math.log1p(threshold), 2 * math.hypot(_noise(before), _noise(after))):
        return "changed" if before.candidate != after.candidate else "same"
    return "slower" if log_ratio > 0 else "faster"


def _noise(winner: PulledWinner) -> float:
    """Estimates the standard error of a winner's median time, as a fraction of that time."""
    if not winner.samples:
        return 0
    deviation = statistics.median(abs(sample - winner.microseconds) for sample in winner.samples)
    # For normal noise, sigma is 1.483 median deviations, and a median's standard error is 1.253 times a mean's.
    return 1.86 * deviation / math.sqrt(len(winner.samples)) / winner.microseconds
