"""The child that runs candidates on one slot, replaced whenever one of them may have harmed it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from farm.canonical import digest
from farm.errors import FarmError
from farm.hardware.slots import Slot
from farm.records.types import Candidate, Outcome
from farm.tuners.protocol import Task
from farm.worker.fork_server import ChildError
from farm.worker.locks import Hold
from farm.worker.processes import LEAK_BYTES, Child, Nursery

T = TypeVar("T")
RETRIED: tuple[Outcome, ...] = ("timeout", "crash")


class TaskError(FarmError):
    """No candidate is to blame, and the task cannot go on."""


@dataclass(frozen=True)
class Built:
    candidate: Candidate
    artifact: Any

    @property
    def key(self) -> str:
        return digest(self.candidate)


@dataclass(frozen=True)
class Failure:
    outcome: Outcome
    error: str


class Runner:
    """Its user holds the slot exclusively, except to `wake` it."""

    def __init__(self, nursery: Nursery, slot: Slot) -> None:
        self.nursery, self._slot = nursery, slot
        self._child: Child | None = None
        self._task: Task | None = None
        self._leaked = 0
        self.cache: Any = "warm"

    def wake(self, shared: Hold) -> None:
        try:
            self._started().call("wake", shared=shared)
        except ChildError:
            self.close()  # the first task will meet the same fault, and report it

    def open(self, task: Task) -> Child:
        """A child with this task's bench. Kernels stay loaded only while nothing has failed."""
        if self._child and self._child.alive and self._task == task:
            return self._child
        for is_last_try in (False, True):
            try:
                child = self._started()
                self.cache = child.call("open_bench", task)
                child.settled_memory = None
                break
            except ChildError as error:
                self.close()
                if is_last_try or error.uncheckable or error.bad_input:
                    raise TaskError(error.message) from None
        self._task = task
        return child

    def ask(self, task: Task, method: str) -> Any:
        """A call that runs no candidate, and needs none loaded."""
        try:
            return self.open(task).call(method)
        except ChildError:
            self.close()  # an earlier candidate may have spoilt it
        try:
            return self.open(task).call(method)
        except ChildError as error:
            self.close()
            raise TaskError(error.message) from None

    def attempt(self, task: Task, action: Callable[[Child], T]) -> T | Failure:
        """Runs a candidate. Whatever goes wrong is its outcome."""
        child = self.open(task)
        try:
            return action(child)
        except ChildError as error:
            if error.uncheckable:
                raise TaskError(error.message) from None
            failure = Failure(error.outcome or "run_error", error.message)
        if failure.outcome == "wrong":
            self._task = None  # it may have written over the inputs or the expected outputs
            try:
                child.call("drop_benches")
            except ChildError:
                self.close()
        elif failure.outcome != "out_of_resources":
            self.close()  # a CUDA error is sticky
        return failure

    def unload(self, child: Child, key: str) -> None:
        memory = child.call("unload", key)
        self._leaked += memory - (child.settled_memory or memory)
        child.settled_memory = memory
        if self._leaked > LEAK_BYTES:
            self.close()

    def close(self) -> None:
        if self._child:
            self._child.end()
        self._child = self._task = None

    def _started(self) -> Child:
        if self._child is None or not self._child.alive:
            self._child, self._task, self._leaked = self.nursery.spawn(self._slot), None, 0
            self._child.pin(self._slot.cores)
        return self._child
