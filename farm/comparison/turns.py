"""Runs a program in turns without and with the winners, on equal terms."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

from farm.comparison.running import Ending, Program
from farm.comparison.significance import has_enough_rounds
from farm.errors import FarmError
from farm.runtime.activation import Activation, program_environment
from farm.runtime.timing import TIMING_VARIABLE
from farm.runtime.timing.log import RunTiming, read_timing

_CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "FARM_CACHE_DIR")
_HANG_FACTOR, _HANG_SECONDS = 10, 60.0  # a later run hangs if it takes that many times the first, and that much more


@dataclass(frozen=True)
class Run:
    """Holds what one successful run of the program took and printed."""

    seconds: float
    timing: RunTiming
    output: str


@dataclass
class Turns:
    """Holds the runs of both sides. Each side's first run had empty caches, and the others are paired by round."""

    stock: list[Run] = field(default_factory=list)
    farm: list[Run] = field(default_factory=list)

    @property
    def sides(self) -> tuple[list[Run], list[Run]]:
        return self.stock, self.farm

    @property
    def has_steady_time(self) -> bool:
        return all(run.timing.steady_seconds for run in self.stock[1:] + self.farm[1:])

    def times(self, of: Callable[[Run], float]) -> tuple[list[float], list[float]]:
        """Returns one figure of every round, for the stock side and for farm's."""
        return [of(run) for run in self.stock[1:]], [of(run) for run in self.farm[1:]]

    def deciding_times(self) -> tuple[list[float], list[float]]:
        """Returns the steady times, or the whole times of a program that calls nothing twice."""
        is_steady = self.has_steady_time
        return self.times(lambda run: run.timing.steady_seconds if is_steady else run.seconds)


class _Side:
    """Runs the program one way, with compile caches that only its own runs fill."""

    def __init__(self, program: Program, environment: Mapping[str, str], folder: Path, runs: list[Run]) -> None:
        self._program, self._folder, self._runs = program, folder, runs
        folder.mkdir()
        self._environment = {**environment, **{name: str(folder / name.lower()) for name in _CACHE_VARIABLES}}

    def run(self, timeout: float | None = None) -> Ending:
        with tempfile.TemporaryDirectory(dir=self._folder, ignore_cleanup_errors=True) as log:
            ending = self._program.run(self._environment | {TIMING_VARIABLE: log}, timeout)
            if ending.status == 0:
                self._runs.append(Run(ending.seconds, read_timing(Path(log)), ending.output))
        return ending


def run_in_turns(program: Program, winners: Activation, rounds: int | None, say: Callable[[str], None]) -> Turns:
    """Runs the program once on each side, and then for `rounds` rounds, or until the answer is clear.

    Raises FarmError if a run fails or hangs. `say` is given a line about each round.
    """
    turns = Turns()
    with tempfile.TemporaryDirectory(prefix="farm-compare-", ignore_cleanup_errors=True) as scratch:
        stock = _Side(program, program_environment(program.environment), Path(scratch, "a"), turns.stock)
        farm = _Side(program, program_environment(program.environment, winners), Path(scratch, "b"), turns.farm)
        _run_first(stock, farm)
        say(f"first runs, with empty caches: {_last_times(turns)}")
        timeout = _HANG_FACTOR * max(turns.stock[0].seconds, turns.farm[0].seconds) + _HANG_SECONDS
        order, done, start = [(stock, "without"), (farm, "with")], 0, monotonic()
        while done < rounds if rounds else not has_enough_rounds(*turns.deciding_times(), monotonic() - start):
            for side, word in order:
                if (ending := side.run(timeout)).status != 0:
                    raise FarmError(ending.describe_failure(f"{word} the winners, although its first run worked"))
            order.reverse()
            done += 1
            say(f"round {done}: {_last_times(turns)}")
    return turns


def _run_first(stock: _Side, farm: _Side) -> None:
    """Fills both sides' caches. Farm goes first, so that whatever else gets warm favours the stock side."""
    with_winners = farm.run()
    if with_winners.status is None:
        raise FarmError(with_winners.describe_failure("in its first run, with the winners"))
    without = stock.run()
    if without.status != 0:
        cause = "in its second run, without the winners. It must be able to run repeatedly"
        raise FarmError(without.describe_failure("without the winners" if with_winners.status else cause))
    if with_winners.status != 0:
        raise FarmError(with_winners.describe_failure("with the winners, but works without them"))


def _last_times(turns: Turns) -> str:
    return f"{turns.stock[-1].seconds:.1f} s without the winners, {turns.farm[-1].seconds:.1f} s with them"
