"""Defines what a tuner must do, and the data that it exchanges with the farm. It is called in this order:

driver                 plan          campaign entry -> requests
child on a worker      discover      request -> tasks, on the class that they are for
                       resolve       a task that waited for others -> the task to tune
                       searcher      proposes candidates, and observes their results
                       build         candidate -> artifact, in parallel on every core that is not timing
                       bench         checks and times artifacts, owning the device
farm pull-database     export        winners -> files

A child is forked from a process that has imported `preload`, serves many calls, and may be killed at any time.
The one that times on a GPU calls `import_user_code` while the others discover.
Whatever crosses between processes must pickle without importing a framework.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from farm.canonical import Json, digest
from farm.hardware.classes import HardwareClass, Kind
from farm.records.history import Winner
from farm.records.types import (
    Alias,
    Baseline,
    Candidate,
    Check,
    CheckKind,
    Final,
    Finalist,
    Outcome,
    Peak,
    Toolchain,
    Trial,
    Work,
    Workload,
    stamp,
)
from farm.tuners.entry import Entry
from farm.tuners.sources import Sources

# A tuner in another package imports the types of records from here, and not from farm.records.
__all__ = [
    "Alias",
    "Baseline",
    "Bench",
    "Candidate",
    "Case",
    "Check",
    "CheckKind",
    "Final",
    "Finalist",
    "HardwareClass",
    "Imported",
    "Kernel",
    "KernelWithParts",
    "Kind",
    "Knowledge",
    "Outcome",
    "Peak",
    "Request",
    "Searcher",
    "Site",
    "Task",
    "Toolchain",
    "Trial",
    "Tuner",
    "Winner",
    "Work",
    "Workload",
    "stamp",
]


@dataclass(frozen=True)
class Request:
    """Describes a part of an entry, usually one shape, whose tasks a worker can discover."""

    name: str
    shape: Json
    spec: Json


@dataclass(frozen=True)
class Site:
    """Says where a child runs. Its threads, cores and GPU are already set for torch, TVM and "cuda"."""

    hardware: HardwareClass
    root: Path  # the campaign's folder, on this node
    scratch: Path  # shared by this node's children for this class, and removed when the campaign ends


@dataclass(frozen=True)
class Case:
    """Describes one input that a task's candidates must be right on, and are timed on."""

    inputs: str  # names that input, and stays the same when the user edits code or the reference
    check: Literal["reference", "agreement"]
    digest: str  # changes with the input or with what decides the right answer, never with the candidates
    spec: Json
    weight: float = 1.0  # how often it runs
    launches: tuple[str, ...] = ()  # digests by which serving recognises this input, if the workload's key cannot


@dataclass(frozen=True)
class Task:
    """Describes one workload to tune on one class.

    Tasks with equal workload keys are tuned once: the driver joins their cases, stock and spaces.
    """

    workload: Workload  # its tuner may be one that the discovering tuner `uses`
    cases: tuple[Case, ...]
    stock: tuple[Candidate, ...] = ()  # what the user gets with no farm; the best of them is always a finalist
    spaces: tuple[Json, ...] = ()  # what each entry asked to search; the searcher takes their union
    after: tuple[str, ...] = ()  # keys of workloads whose winners `resolve` needs
    default_trials: int | None = None  # with no budget in the campaign; None is the whole space
    least_trials: int | None = None  # however late it is; None is enough to try its stock
    deadline: float = 1.0  # the part of a budget's minutes after which its search ends, so that later tasks have time
    build_seconds: float = 120
    # Unless the user has set `build_seconds`, a build that is far slower than the others and not stock is cut short.
    has_set_timeout: bool = False
    run_seconds: float = 30  # for each of load, check and one timing sample
    most_searchers: int = 1  # at once; each observes every result, and shares the first guesses by `Knowledge.seat`
    has_breakdown: bool = False  # whether its kernels are `KernelWithParts`

    @property
    def weight(self) -> float:
        return sum(case.weight for case in self.cases)

    @property
    def check(self) -> Check:
        """Returns what the records of this task say about how it was checked."""
        check: Check = {
            "kind": "reference" if all(case.check == "reference" for case in self.cases) else "agreement",
            "digest": digest(sorted(case.digest for case in self.cases)),
            "inputs": sorted({case.inputs for case in self.cases}),
        }
        if launches := sorted({launch for case in self.cases for launch in case.launches}):
            check["launches"] = launches
        return check


@dataclass(frozen=True)
class Knowledge:
    """Holds what the database knows when a search starts, or restarts on another node."""

    trials: list[Trial] = field(default_factory=list)  # this task's own, under its present check
    seeds: list[Candidate] = field(default_factory=list)  # winners under other checks or toolchains, and imports
    related: list[Trial] = field(default_factory=list)  # of its family: other shapes, classes and toolchains
    budget: int | None = None  # the most trials that the task will have, those above included
    # This searcher's index, and how many started together. Those split the first guesses; a later one gets none.
    seat: tuple[int, int] = (0, 1)


class Imported(NamedTuple):
    """Holds another tool's results. The trials are `unchecked`, and all their fields follow from the content."""

    workloads: list[Workload]
    trials: list[Trial]
    problems: list[str]  # "FILE:LINE: cause" for each line that was left out


class Searcher(Protocol):
    """Proposes a task's candidates. It may be lost at any time, and is then rebuilt from `Knowledge`."""

    def propose(self, count: int) -> list[Candidate] | None:
        """Returns up to `count` candidates that are neither tried nor pending, the stock and the valid seeds first.

        It is called again before the results are in. [] means nothing for now, and None that the space has ended.
        """

    def observe(self, trials: list[Trial]) -> None: ...


class Kernel(Protocol):
    """Checks and times one loaded candidate."""

    def check(self) -> None:
        """Runs every case on poisoned outputs, and raises an error of farm.measure.outcomes if one is wrong."""

    def time(self) -> float:
        """Takes one sample, in microseconds: the weighted mean over the cases. It should take a few milliseconds."""


class KernelWithParts(Kernel, Protocol):
    """Also times the parts of a candidate, so that one trial can tell a searcher about each of them."""

    def breakdown(self) -> dict[str, float]:
        """Returns each part's microseconds by its name. A trial holds them as its `breakdown`."""


class Bench(ABC):
    """Holds one task's inputs and expected outputs, on the device. An error in making a bench fails the task."""

    cache: Literal["warm", "cold"] = "warm"

    @abstractmethod
    def load(self, candidate: Candidate, artifact: Any) -> Kernel:
        """Turns what `Tuner.build` returned into a kernel."""

    def baseline(self) -> tuple[str, Callable[[], float]] | None:
        """Returns the name and the timer of what the user would run instead. None means the best stock candidate."""
        return None

    def untuned(self) -> Callable[[], float] | None:
        """Returns the timer of what farm would run with no winners, if no stock candidate is that. Finals time it."""
        return None

    def needs_witnesses(self) -> bool:
        """Says whether the expected outputs are still to be found by running stock candidates, called witnesses.

        While it holds, the worker passes the stock candidates to `witness`, each once per node. A witness may crash the
        child, so keep the outputs seen so far in `Site.scratch`. One that fails has no vote. If the stock runs out
        first, `Kernel.check` decides from those that ran, or raises UncheckableError.
        """
        return False

    def witness(self, candidate: Candidate, artifact: Any) -> None:
        """Runs a stock candidate, and keeps its outputs as a vote for the expected ones."""
        raise NotImplementedError


class Tuner(ABC):
    """Tunes the entries of one kind or more. `farm/tuners/NAME/tuner.py` defines an instance as `TUNER`.

    Importing that module must import no framework.
    """

    name: ClassVar[str]
    entries: ClassVar[Mapping[str, type[Entry]]]  # by the campaign key that marks such an entry
    kinds: ClassVar[tuple[Kind, ...]]
    uses: ClassVar[tuple[str, ...]] = ()  # other tuners, for which `discover` also returns tasks
    formats: ClassVar[tuple[str, ...]] = ()  # other tools' files that `export_as` writes

    @abstractmethod
    def plan(self, entry: Any, sources: Sources) -> list[Request]:
        """Splits an entry into requests, with no user code run and no framework imported.

        It raises InputError for a bad entry, and the caller adds the entry's place in the file.
        """

    @abstractmethod
    def toolchain(self, hardware: HardwareClass) -> Toolchain:
        """Returns the installed versions that shape this tuner's code. It must be quick, and touch no GPU."""

    def environment(self, hardware: HardwareClass) -> dict[str, str]:
        """Returns the environment variables that must be set before `preload`."""
        return {}

    @abstractmethod
    def preload(self, hardware: HardwareClass) -> None:
        """Imports what is slow to import. The process is forked afterwards, so it must start no threads and no CUDA."""

    def import_user_code(self, request: Request, site: Site) -> None:  # noqa: B027
        """Imports what a request's benches will, if that may be slow. A GPU's child calls it during discovery."""

    @abstractmethod
    def discover(self, request: Request, site: Site) -> list[Task]:
        """Returns the tasks behind a request, and may run user code. Raises InputError where the entry is at fault."""

    def resolve(self, task: Task, winners: Mapping[str, Winner], site: Site) -> Task:
        """Returns the task to tune, once those in `task.after` have ended. One with no winner is not in `winners`."""
        return task

    @abstractmethod
    def searcher(self, task: Task, knowledge: Knowledge, site: Site) -> Searcher: ...

    @abstractmethod
    def build(self, task: Task, candidate: Candidate, site: Site) -> Any:
        """Returns an artifact for `Bench.load` on the same node. An error is a build_error, unless it names its
        outcome.
        """

    @abstractmethod
    def bench(self, task: Task, site: Site) -> Bench: ...

    def is_model(self, workload: Workload) -> bool:
        """Says whether a workload is a whole model, whose time includes that of the tasks in its `Task.after`."""
        return False

    def candidate_count(self, task: Task) -> int | None:
        """Returns how many candidates a task has in all, if that is known with no searcher and no framework."""
        return None

    def source_change(self, workload: Workload, winner: Candidate, stock: Candidate | None) -> str | None:
        """Returns the change to the user's source that has the winner's effect, if one line says it.

        `stock` is the best stock candidate, if it is known. This imports no framework.
        """
        return None

    def parts(self, candidate: Candidate) -> Mapping[str, Candidate]:
        """Returns the candidates of other tasks that this one holds copies of, by their workloads' keys.

        A pull leaves a candidate out if one of those has been revoked or found wrong.
        """
        return {}

    def revive(self, workload: Workload, winner: Candidate, site: Site) -> Task | None:
        """Returns the task of a pulled winner if its definition is enough, so that `farm verify` needs no campaign."""
        return None

    def export(self, winners: Sequence[tuple[Workload, Candidate, float]], hardware: HardwareClass, to: Path) -> Json:
        """Writes files for other tools beside the pulled winners.json, and returns fields for the manifest."""
        return {}

    def export_as(
        self,
        format: str,
        winners: Sequence[tuple[Workload, Candidate, float]],
        hardware: HardwareClass,
        toolchain: Toolchain,
        to: Path,
    ) -> None:
        """Writes one of `formats` into the empty folder `to`, or nothing if no winner fits that format."""
        raise NotImplementedError

    def read_foreign(self, path: Path) -> Imported | None:
        """Reads the results that a stock tuner left in `path`, for `farm merge`. Returns None for any other path."""
        return None
