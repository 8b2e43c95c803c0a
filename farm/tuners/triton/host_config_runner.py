"""Checks and times, as a whole, a function that takes its config on the host."""

from typing import Any

from farm.canonical import Json
from farm.measure.outcomes import UncheckableError
from farm.measure.timers import timer
from farm.records.types import Candidate
from farm.runtime.triton.intercept import Arguments, Keywords, handled_by
from farm.runtime.triton.launch import Launch
from farm.tuners.protocol import Site
from farm.tuners.triton.calls import bound_function, reference_answer, seed
from farm.tuners.triton.case_runner import Replay, Timer, occasion
from farm.tuners.triton.memory import Allocations, Guards, Undo
from farm.tuners.triton.outputs import Answer, Outputs, Testimony, flaw_of, outputs_of


class Watching(Guards):
    """Guards every launch of one call, and remembers what it may overwrite."""

    def __init__(self, device: str, turn: int, undo: Undo) -> None:
        super().__init__(device, turn)
        self._undo = undo
        self.launches: list[Launch] = []
        undo.next_call()

    def jit(self, kernel: Any, args: Arguments, kwargs: Keywords) -> Any:
        self.launches.append(Launch(kernel, args, kwargs))
        self._undo.note(self.launches[-1])
        return super().jit(kernel, args, kwargs)


class HostReplay(Replay):
    """With no reference, the right answer is that of `config=None`."""

    def __init__(self, spec: Json, site: Site) -> None:
        self._function = bound_function(spec["function"], spec, site)
        self._device, self._precision = site.hardware.device, spec["precision"]
        self.reference = reference_answer(spec, site)
        if self.reference is None:
            usual = self.testify(None)
            if usual.flaw:
                raise UncheckableError(usual.flaw)
            self.reference = Answer(usual.outputs, self._precision)

    def testify(self, candidate: Candidate | None) -> Testimony:
        first, second = self._calls(candidate, 2)
        if problem := Answer(first, self._precision).mismatch(second):
            raise UncheckableError(f"uncheckable: with config={candidate}, from one run to the next, {problem}")
        return Testimony(first, flaw_of(first.values()))

    def check(self, candidate: Candidate, answer: Answer, poisoned: list[str], resets: list[bool]) -> None:
        for turn, outputs in enumerate(self._calls(candidate, len(resets))):
            answer.require(outputs, occasion(turn))

    def timer(self, candidate: Candidate | None) -> Timer:
        undo = Undo()
        self._call(candidate, 0, undo)
        undo.rewind()
        sample = timer(self._device, lambda: self._function(config=candidate and dict(candidate)), seed)

        def leaving_no_trace() -> float:
            microseconds = sample()
            undo.rewind()  # or a cached output would hold the right answer for the next config
            return microseconds

        return leaving_no_trace

    def _calls(self, candidate: Candidate | None, count: int) -> list[Outputs]:
        undo = Undo()
        try:
            return [self._call(candidate, turn, undo) for turn in range(count)]
        finally:
            undo.rewind()

    def _call(self, candidate: Candidate | None, turn: int, undo: Undo) -> Outputs:
        seed()
        with handled_by(Watching(self._device, turn, undo)), Allocations(turn):
            returned = self._function(config=candidate and dict(candidate))
        return outputs_of(returned)
