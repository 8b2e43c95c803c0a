"""`farm diff`: what changed between two sets of winners."""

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

Verdict = Literal["slower", "lost", "faster", "new", "changed", "same"]
Side = dict[tuple[str, str], tuple[Toolchain, PulledWinner]]  # by class and workload key


@dataclass(frozen=True)
class Change:
    workload: str
    tuner: str
    hardware: str
    shape: Json
    verdict: Verdict
    old_microseconds: float | None
    new_microseconds: float | None
    options: Json

    @property
    def is_regression(self) -> bool:
        return self.verdict in ("slower", "lost")


def read_side(text: str, database: str | None) -> Side:
    """A pulled folder, or NAME=VERSION for that toolchain's winners in the database."""
    if "=" not in text or Path(text).exists():
        return {
            (section.hardware.name, winner.workload["key"]): (section.toolchain, winner)
            for section in PulledFolder(text).sections()
            for winner in section.winners
        }
    wanted, store = WantedToolchain.parse([text]), open_store(database)
    groups = defaultdict(list)
    won = [standing for standing in store.winners(Selection()) if standing.winner]
    for standing in won:
        groups[standing.record["hardware"], standing.record["tuner"]].append(standing)
    chosen = [standing for group in groups.values() for standing in wanted.choose(group, None)]
    workloads = store.workloads(standing.record["workload"] for standing in chosen)
    side = {
        (each.record["hardware"], key): (each.toolchain, winner)
        for each in chosen
        if (key := each.record["workload"]) in workloads and (winner := pulled_winner(each, workloads[key]))
    }
    if not side:
        held = "; ".join(sorted({describe_toolchain(standing.toolchain) for standing in won})) or "none"
        raise InputError(f"{store.name} has no winners for {text}. Its toolchains: {held}")
    return side


def compare(old: Side, new: Side, threshold: float) -> list[Change]:
    """A time counts as different if it moved by more than `threshold`, a fraction, and by more than its noise."""
    changes = []
    for key in sorted(old.keys() | new.keys()):
        workload = (new.get(key) or old[key])[1].workload
        times = [side[key][1].microseconds if key in side else None for side in (old, new)]
        verdict = "new" if key not in old else "lost" if key not in new else _verdict(old[key], new[key], threshold)
        task = (workload["name"], workload["tuner"], key[0], workload["shape"])
        changes.append(Change(*task, verdict, times[0], times[1], options_of(workload)))
    return sorted(changes, key=lambda change: (change.hardware, change.workload, describe_shape(change.shape)))


def _verdict(old: tuple[Toolchain, PulledWinner], new: tuple[Toolchain, PulledWinner], threshold: float) -> Verdict:
    (old_toolchain, before), (new_toolchain, after) = old, new
    if (old_toolchain, before.candidate) == (new_toolchain, after.candidate):
        return "same"  # the same code, whatever two finals measured
    moved = math.log(after.microseconds / before.microseconds)
    if abs(moved) <= max(math.log1p(threshold), 2 * math.hypot(_noise(before), _noise(after))):
        return "changed" if before.candidate != after.candidate else "same"
    return "slower" if moved > 0 else "faster"


def _noise(winner: PulledWinner) -> float:
    """The standard error of the median, as a fraction of it."""
    if not winner.samples:
        return 0
    deviation = statistics.median(abs(sample - winner.microseconds) for sample in winner.samples)
    return 1.86 * deviation / math.sqrt(len(winner.samples)) / winner.microseconds
