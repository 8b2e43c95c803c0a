"""What the bench needs of one case, whether it is a function or a captured launch."""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch

from farm.measure.outcomes import CandidateError
from farm.measure.timers import timer
from farm.records.types import Candidate
from farm.runtime.triton.fingerprint import enclosed
from farm.runtime.triton.launch import Launch
from farm.tuners.triton.memory import Copies
from farm.tuners.triton.outputs import Answer, Testimony

Timer = Callable[[], float]


class Replay(ABC):
    reference: Answer | None = None

    @abstractmethod
    def testify(self, candidate: Candidate) -> Testimony:
        """Raises if the config does not even agree with itself, or with the reference."""

    @abstractmethod
    def check(self, candidate: Candidate, answer: Answer, poisoned: list[str], resets: list[bool]) -> None:
        """One run for each of `resets`, which says whether the autotuner prepares its arguments."""

    @abstractmethod
    def timer(self, candidate: Candidate) -> Timer:
        """For a candidate that has passed `check`."""


class TimedLaunch:
    """A private copy of a launch, which any config can repeat from the same state."""

    def __init__(self, launch: Launch, device: str) -> None:
        copies = Copies(launch.args, launch.kwargs, device)
        kwargs = copies.kwargs | {"grid": _frozen(launch.kwargs["grid"])}
        self._launch, self._device = Launch(launch.kernel, copies.args, kwargs), device
        self._buffers = [(live, live.clone()) for live in copies.buffers]

    def timer(self, candidate: Candidate) -> Timer:
        launch = self._launch
        run = partial(launch.runner(launch.config(candidate)), *launch.args, **launch.kwargs)
        _restore(self._buffers)
        run()
        written = [(live, saved) for live, saved in self._buffers if not torch.equal(live, saved)]
        _restore(written)
        sample = timer(self._device, run, partial(_restore, written))

        def leaving_no_trace() -> float:
            microseconds = sample()
            _restore(written)
            return microseconds

        return leaving_no_trace


def mean_timer(timers: list[Timer], weights: list[float] | None = None) -> Timer:
    return lambda: statistics.fmean([sample() for sample in timers], weights)


def admitted_config(launch: Launch, candidate: Candidate) -> object:
    if not launch.admitted([candidate]):
        raise CandidateError("the kernel's own pruning rejects it for these arguments")
    return launch.config(candidate)


def occasion(turn: int) -> str:
    return f"on run {turn + 1}, " if turn else ""


def _frozen(grid: Any) -> Any:
    """A grid made in a loop would otherwise see the last values of the loop's variables."""
    if not isinstance(grid, FunctionType):
        return grid
    values = enclosed(grid)
    cells = tuple(CellType(values.get(name)) for name in grid.__code__.co_freevars)
    frozen = FunctionType(grid.__code__, grid.__globals__, grid.__name__, grid.__defaults__, cells)
    frozen.__kwdefaults__ = grid.__kwdefaults__
    return frozen


def _restore(buffers: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for live, saved in buffers:
        live.copy_(saved)
