"""Finds what changed between two sets of winners, for `farm diff`."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from farm.canonical import Json
from farm.database.store import open_store
from farm.database.task_results import Selection
from farm.errors import InputError
from farm.measure.ranking import is_clearly_faster, noise_margin
from farm.records.labels import describe_shape, options_of
from farm.records.types import Toolchain, slowdown_of
from farm.results.pulling import pulled_winner
from farm.results.toolchains import WantedToolchain
from farm.runtime.folder import PulledFolder, PulledWinner, describe_toolchain

ChangeKind = Literal["slower", "lost", "faster", "new", "changed", "same"]  # changed: another candidate, as fast
_OWN_BASELINES = ("stock", "config=None")  # which the task's own toolchain compiles


class Side(NamedTuple):
    """Holds one of a task's two winners."""

    toolchain: Toolchain
    winner: PulledWinner
    slowdown: float = 1.0  # of the device during its final; a pulled folder does not say


WinnerSet = dict[tuple[str, str], Side]  # by class and workload key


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
            (section.hardware.name, winner.workload["key"]): Side(section.toolchain, winner)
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
            winners[result.record["hardware"], key] = Side(result.toolchain, winner, slowdown_of(result.record))
    if not winners:
        toolchains = "; ".join(sorted({describe_toolchain(result.toolchain) for result in won})) or "none"
        raise InputError(f"{store.name} has no winners for {text}. Its toolchains: {toolchains}")
    return winners


def compare(old: WinnerSet, new: WinnerSet, threshold: float) -> list[Change]:
    """Returns a Change for every task in either set.

    A time counts as different if it moved by more than `threshold`, a fraction, and by more than noise could explain.
    """
    changes, pairs = [], len(old.keys() & new.keys())
    for key in sorted(old.keys() | new.keys()):
        workload = (new.get(key) or old[key]).winner.workload
        times = [winners[key].winner.microseconds if key in winners else None for winners in (old, new)]
        kind: ChangeKind = "new" if key in new else "lost"
        if key in old and key in new:
            kind = _classify(old[key], new[key], threshold, pairs)
        task = (workload["name"], workload["tuner"], key[0], workload["shape"])
        changes.append(Change(*task, kind, times[0], times[1], options_of(workload)))
    return sorted(changes, key=lambda change: (change.hardware, change.workload, describe_shape(change.shape)))


def _classify(old: Side, new: Side, threshold: float, pairs: int) -> ChangeKind:
    """Compares a task's two winners, as one of so many `pairs`, each of which noise may make look different."""
    before, after = old.winner, new.winner
    if (old.toolchain, before.candidate) == (new.toolchain, after.candidate):
        return "same"  # the same code, whatever two finals measured
    logs = ([math.log(max(sample, 1e-9)) for sample in winner.samples] for winner in (before, after))
    noise = math.hypot(*(noise_margin(each, pairs) for each in logs))
    least = math.exp(max(math.log1p(threshold), noise))
    ratios = _possible_ratios(old, new)
    # Two finals differ by more than their samples show, so even steady ones need a clear margin.
    if min(ratios) > least and is_clearly_faster(1, than=min(ratios)):
        return "slower"
    if max(ratios) < 1 / least and is_clearly_faster(max(ratios), than=1):
        return "faster"
    return "changed" if before.candidate != after.candidate else "same"


def _possible_ratios(old: Side, new: Side) -> list[float]:
    """Returns the new time over the old: as measured, and allowing for each sign that the device's speed differed.

    A baseline is such a sign where it is the same code in both finals.
    """
    ratio, before, after = new.winner.microseconds / old.winner.microseconds, old.winner.baseline, new.winner.baseline
    ratios = [ratio, ratio * old.slowdown, ratio / new.slowdown]
    has_own_baseline = before is not None and before[0] in _OWN_BASELINES
    if before and after and before[0] == after[0] and (old.toolchain == new.toolchain or not has_own_baseline):
        ratios.append(ratio * before[1] / after[1])
    return ratios
