"""Checks one kernel of a function by what the function returns, and times that kernel's launches alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from farm.canonical import Json
from farm.measure.outcomes import CandidateError
from farm.records.types import Candidate
from farm.runtime.triton.intercept import Arguments, Handler, Keywords, handled_by
from farm.runtime.triton.launch import Launch
from farm.tuners.protocol import Site
from farm.tuners.triton.calls import bound_function, reference_answer, seed, task_key
from farm.tuners.triton.case_runner import Replay, TimedLaunch, Timer, admitted_config, mean_timer, occasion
from farm.tuners.triton.memory import Allocations, Guards, Undo
from farm.tuners.triton.other_kernels import Companions
from farm.tuners.triton.outputs import Answer, Outputs, Testimony, flaw_of, outputs_of
from farm.tuners.triton.scratch import scratch_path

_MOST_TIMED_LAUNCHES = 4


class Steering(Handler):
    """Passes `steer` the launches that are tasks: autotuned ones, and plain ones too if `jit`."""

    def __init__(self, jit: bool) -> None:
        self._jit = jit

    def autotuned(self, kernel: Any, args: Arguments, kwargs: Keywords) -> Any:
        return self._steered(Launch(kernel, args, kwargs))

    def jit(self, kernel: Any, args: Arguments, kwargs: Keywords) -> Any:
        return self._steered(Launch(kernel, args, kwargs)) if self._jit else super().jit(kernel, args, kwargs)

    def steer(self, launch: Launch) -> Any:
        raise NotImplementedError

    def _steered(self, launch: Launch) -> Any:
        with handled_by(Handler()):
            return launch.run(launch.own_configs[0]) if launch.kwargs.get("warmup") else self.steer(launch)


class _Run(Steering):
    """One call of the function."""

    def __init__(self, replay: "FunctionReplay", candidate: Candidate, turn: int, reset: bool, record: bool) -> None:
        super().__init__(replay.spec["jit"])
        self._replay, self._candidate, self._turn, self._reset, self._record = replay, candidate, turn, reset, record
        self._seen: set[str] = set()
        self.timed: list[TimedLaunch] = []
        self.failure: Exception | None = None

    @property
    def reached_target(self) -> bool:
        return self._replay.key in self._seen

    def steer(self, launch: Launch) -> Any:
        replay = self._replay
        key = task_key(launch, replay.spec["buckets"])
        is_first = key not in self._seen
        self._seen.add(key)
        replay.undo.note(launch)
        if key == replay.key:
            try:
                return self._run_target(launch, is_first)
            except Exception as error:
                self.failure = error  # the function may swallow it, and fall back on other code
                raise
        chosen = replay.companions.configs.get(key)
        config = launch.config(chosen) if chosen else launch.own_configs[0]
        if is_first:
            launch.reset(config)
        with replay.companions.launching(key, replay.device):
            return Guards(replay.device, self._turn).run(launch, config)

    def _run_target(self, launch: Launch, is_first: bool) -> Any:
        config = admitted_config(launch, self._candidate)
        if is_first and self._reset:
            launch.reset(config)
        if self._record and len(self.timed) < _MOST_TIMED_LAUNCHES:
            self.timed.append(TimedLaunch(launch, self._replay.device))
        return Guards(self._replay.device, self._turn).run(launch, config)


class FunctionReplay(Replay):
    def __init__(self, key: str, spec: Json, site: Site) -> None:
        self.key, self.spec, self.device = key, spec, site.hardware.device
        self._function = bound_function(spec["function"], spec, site)
        self.reference = reference_answer(spec, site)
        folder = scratch_path(site, "companions", key, spec["function"], spec["shape"], spec["companions"])
        self.companions = Companions(spec["companions"], folder)
        self._timed: list[TimedLaunch] = []
        self._pointees: list[Any] = []

    def testify(self, candidate: Candidate) -> Testimony:
        def run() -> Testimony:
            with self._undoing():
                outputs = self._call(candidate, 0, reset=True)
                answer = self.reference or Answer(outputs, self.spec["precision"])
                answer.require(outputs)
                answer.require(self._call(candidate, 1, reset=True), "from one run to the next, ")
                needs_reset = self.spec["resets"] and any(
                    answer.mismatch(self._call(candidate, turn, reset=False)) for turn in (2, 3)
                )
            return Testimony(outputs, flaw_of(outputs.values()), needs_reset=needs_reset)

        return self.companions.attempt(run, is_sound=lambda testimony: testimony.flaw is None)

    def check(self, candidate: Candidate, answer: Answer, poisoned: list[str], resets: list[bool]) -> None:
        def run() -> None:
            timed: list[TimedLaunch] | None = None if self._timed else []
            with self._undoing():
                for turn, reset in enumerate(resets):
                    answer.require(self._call(candidate, turn, reset, None if turn else timed), occasion(turn))
            self._timed = self._timed or timed or []

        self.companions.attempt(run)

    def timer(self, candidate: Candidate) -> Timer:
        return mean_timer([launch.timer(candidate) for launch in self._timed])

    @contextmanager
    def _undoing(self) -> Iterator[None]:
        self.undo = Undo()
        try:
            yield
        finally:
            self.undo.rewind()
            del self.undo

    def _call(self, candidate: Candidate, turn: int, reset: bool, timed: list[TimedLaunch] | None = None) -> Outputs:
        run = _Run(self, candidate, turn, reset, record=timed is not None)
        # Tensors that a timed launch knows only by their addresses must stay allocated.
        keep = self._pointees if timed is not None and self.spec["takes_addresses"] else None
        self.undo.next_call()
        seed()
        with handled_by(run), Allocations(turn, keep):
            returned = self._function()
        if run.failure:
            raise run.failure
        if not run.reached_target:
            raise CandidateError(f"{self.spec['function']} did not launch this kernel again; is its result cached?")
        if timed is not None:
            timed += run.timed
        return outputs_of(returned)
