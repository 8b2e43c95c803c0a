"""Sums up the runs of a comparison: the changes in time, the hits and misses, and whether it proves anything."""

import statistics
from dataclasses import dataclass

from farm.canonical import Json
from farm.comparison.agreement import Agreement, check_agreement
from farm.comparison.significance import Change, estimate_change
from farm.comparison.turns import Run, Turns

_MOST_UNEQUAL_CALLS = 1.01
_NOTABLE_FIRST_RUN, _NOTABLE_SECONDS = 2.0, 10.0


@dataclass(frozen=True)
class EntryChange:
    """Describes one Triton task or compiled graph. Its times are seconds a call, in the steady state."""

    name: str
    calls: int  # in one run
    is_hit: bool  # a graph whose kernels do not all have winners is both a hit and a miss
    is_miss: bool
    stock: float | None  # None if that side never called it twice
    farm: float | None
    change: Change | None

    def as_json(self) -> Json:
        counts = {"name": self.name, "calls": self.calls, "hit": self.is_hit, "miss": self.is_miss}
        times = {"stock_seconds": self.stock, "farm_seconds": self.farm, "significant": False}
        return counts | times | (self.change.as_json() if self.change else {})


@dataclass(frozen=True)
class Comparison:
    """Holds what the winners changed. `steady` and `start_up` are None for a program that calls nothing twice."""

    rounds: int
    whole: Change
    steady: Change | None
    start_up: Change | None
    first_runs: tuple[float, float]  # the seconds of the stock side and of farm's, with empty caches
    starts_sooner: bool  # whether farm's is too much shorter for noise to explain
    entries: list[EntryChange]
    agreement: Agreement
    flaw: str | None  # why a difference in time cannot be put down to the winners
    has_heuristics: bool = False

    @property
    def headline(self) -> Change:
        return self.steady or self.whole

    @property
    def hits(self) -> int:
        return sum(entry.is_hit for entry in self.entries)

    @property
    def misses(self) -> int:
        return sum(entry.is_miss for entry in self.entries)

    @property
    def is_conclusive(self) -> bool:
        """Says whether the runs were alike but for the folder, and something in it was used."""
        return not self.flaw and (self.hits > 0 or (self.has_heuristics and self.misses > 0))

    def as_json(self) -> Json:
        """Returns the figures, with nothing of the command or of what it printed."""

        def checked(figures: Json) -> Json:
            return figures | {"significant": figures["significant"] and self.is_conclusive}

        parts = {"steady": self.steady, "start_up": self.start_up, "whole": self.whole}
        return {
            **checked(self.headline.as_json()),
            "basis": "steady" if self.steady else "whole",
            "hits": self.hits,
            "misses": self.misses,
            "rounds": self.rounds,
            "results": self.agreement.status,
            **{name: change and checked(change.as_json()) for name, change in parts.items()},
            "first_run": dict(zip(("stock_seconds", "farm_seconds"), self.first_runs, strict=True)),
            "kernels": [checked(entry.as_json()) for entry in self.entries],
        }


def sum_up(turns: Turns, has_heuristics: bool = False) -> Comparison:
    steady = start_up = None
    if turns.has_steady_time:
        steady = estimate_change(*turns.deciding_times())
        start_up = estimate_change(*turns.times(lambda run: run.seconds - run.timing.steady_seconds))
    keys = dict.fromkeys(key for run in turns.stock + turns.farm for key in run.timing.entries)
    entries = [_entry_change(turns, key, len(keys)) for key in keys]
    return Comparison(
        rounds=len(turns.stock) - 1,
        whole=estimate_change(*turns.times(lambda run: run.seconds)),
        steady=steady,
        start_up=start_up,
        first_runs=(turns.stock[0].seconds, turns.farm[0].seconds),
        starts_sooner=_starts_sooner(turns),
        entries=sorted(entries, key=lambda entry: -entry.calls * (entry.stock or entry.farm or 0)),
        agreement=check_agreement(turns.stock, turns.farm),
        flaw=_flaw(turns),
        has_heuristics=has_heuristics,
    )


def _entry_change(turns: Turns, key: str, among: int) -> EntryChange:
    def seconds(run: Run) -> float:
        return (key in run.timing.entries and run.timing.entries[key].seconds_per_call) or 0.0

    before, served = ([run.timing.entries[key] for run in runs if key in run.timing.entries] for runs in turns.sides)
    lookups = {is_hit for entry in served for is_hit in entry.lookups}  # a run with warm caches may look nothing up
    is_miss = False in lookups or (bool(served) and served[0].is_tunable and not lookups)
    times = turns.times(seconds)
    change = estimate_change(*times, among) if all(map(all, times)) else None
    stock, farm = (change.stock, change.farm) if change else (statistics.median(each) or None for each in times)
    last = (served or before)[-1]
    return EntryChange(last.name, last.calls, True in lookups, is_miss, stock, farm, change)


def _starts_sooner(turns: Turns) -> bool:
    """Judges the first runs, which are timed once, by the widest spread among either side's later runs."""
    spread = max(max(side) / min(side) for side in turns.times(lambda run: run.seconds))
    stock, farm = turns.stock[0].seconds, turns.farm[0].seconds
    return stock > max(_NOTABLE_FIRST_RUN * spread * farm, farm + _NOTABLE_SECONDS)


def _calls(run: Run) -> int:
    return sum(entry.calls for entry in run.timing.entries.values())


def _flaw(turns: Turns) -> str | None:
    if any(True in entry.lookups for run in turns.stock for entry in run.timing.entries.values()):
        return "the program names a folder of winners itself, so both sides ran on winners"
    stock, farm = map(statistics.mean, turns.times(_calls))
    if (first := _calls(turns.farm[0])) > 2 * max(stock, farm):
        return (
            f"the first run made {first:,} calls of kernels and graphs, and later ones {farm:,.0f}. "
            "The program must do the same work each time, and not resume from files that it has written"
        )
    if max(stock, farm) > _MOST_UNEQUAL_CALLS * min(stock, farm):
        return (
            f"the two sides did different work, {stock:,.0f} calls of kernels and graphs without the winners and "
            f"{farm:,.0f} with them. Give the program a fixed amount of work"
        )
    return None
