"""Runs candidates in a child on one slot, and replaces the child whenever a candidate may have harmed it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from farm.canonical import digest
from farm.errors import FarmError
from farm.hardware.slots import Slot
from farm.records.types import Candidate, Outcome
from farm.tuners.protocol import Task
from farm.worker.calls import ChildError, MethodCall
from farm.worker.child import ChildHandler
from farm.worker.locks import DeviceLock
from farm.worker.processes import LEAK_BYTES, Child, ProcessFactory

T = TypeVar("T")

# An earlier candidate or the machine may have caused these, so the candidate gets a second try in a new child.
RETRIED_OUTCOMES: tuple[Outcome, ...] = ("timeout", "crash")


class TaskError(FarmError):
    """Raised when a task cannot go on, and no candidate is to blame."""


class DisputedTaskError(TaskError):
    """Raised when a task's stock candidates give different answers, so that no winner of it can be trusted."""


@dataclass(frozen=True)
class BuiltCandidate:
    """Holds a candidate and the artifact that `Tuner.build` made of it."""

    candidate: Candidate
    artifact: Any

    @property
    def key(self) -> str:
        return digest(self.candidate)


@dataclass(frozen=True)
class Failure:
    """Says why a candidate could not be built, checked or timed."""

    outcome: Outcome
    error: str


class CandidateRunner:
    """Keeps a healthy child on a slot, with the present task's bench open.

    The caller must hold the slot's lock exclusively, except for `warm_up`.
    """

    def __init__(self, factory: ProcessFactory, slot: Slot) -> None:
        self._factory, self._slot = factory, slot
        self._child: Child | None = None
        self._task: Task | None = None  # whose bench is open in the child
        self._leaked_bytes = 0
        self.cache = "warm"  # the open bench's `Bench.cache`

    def warm_up(self, call: MethodCall[ChildHandler, None], shared: DeviceLock) -> None:
        """Starts the child ahead of the first task, and has it make a call that prepares for that."""
        try:
            self._live_child().run(call, shared=shared)
        except ChildError:
            self.close()  # the first task will meet the same fault, and report it

    def ask(self, task: Task, method: Callable[[ChildHandler], T]) -> T:
        """Calls a method that runs no candidate and needs none loaded.

        If it fails, it is tried once more in a new child. A second failure raises TaskError.
        """
        try:
            return self._child_for(task).call(method)
        except ChildError:
            self.close()  # an earlier candidate may have harmed the child
        try:
            return self._child_for(task).call(method)
        except ChildError as error:
            self.close()
            raise TaskError(error.message) from None

    def attempt(self, task: Task, action: Callable[[Child], T]) -> T | Failure:
        """Does an action that runs a candidate, and returns its result or the candidate's Failure.

        A failure may unload every kernel. Raises TaskError if the task turns out to be uncheckable.
        """
        child = self._child_for(task)
        try:
            return action(child)
        except ChildError as error:
            if error.uncheckable:
                raise (DisputedTaskError if error.disagreement else TaskError)(error.message) from None
            failure = Failure(error.outcome or "run_error", error.message)
        if failure.outcome == "wrong":
            self._task = None  # the candidate may have written over the inputs or the expected outputs
            try:
                child.call(ChildHandler.drop_benches)
            except ChildError:
                self.close()
        elif failure.outcome != "out_of_resources":
            self.close()  # after a CUDA error, every later CUDA call in that process fails
        return failure

    def unload(self, child: Child, key: str) -> None:
        """Unloads a kernel, and ends the child if it has leaked too much since it started."""
        memory = child.call(ChildHandler.unload, key)
        self._leaked_bytes += memory - (child.earlier_memory or memory)
        child.earlier_memory = memory
        if self._leaked_bytes > LEAK_BYTES and self._leaked_bytes > child.call(ChildHandler.harmless_growth):
            self.close()

    def close(self) -> None:
        """Ends the child. The next call starts another."""
        if self._child:
            self._child.end()
        self._child = self._task = None

    def _child_for(self, task: Task) -> Child:
        """Returns a child in which the task's bench is open. Raises TaskError if the bench cannot be made."""
        if self._child and self._child.alive and self._task == task:
            return self._child
        for is_last_try in (False, True):
            try:
                child = self._live_child()
                self.cache = child.call(ChildHandler.open_bench, task)
                child.earlier_memory = None  # a new bench's memory is no leak
                break
            except ChildError as error:
                self.close()
                if is_last_try or error.uncheckable or error.bad_input:
                    raise TaskError(error.message) from None
        self._task = task
        return child

    def _live_child(self) -> Child:
        if self._child is None or not self._child.alive:
            self._child = self._factory.spawn(self._slot)
            self._task, self._leaked_bytes = None, 0
            self._child.pin(self._slot.cores)
        return self._child
