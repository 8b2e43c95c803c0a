"""What a tuner is. The cluster calls it in this order:

driver                 plan          campaign entry -> requests
child on a worker      discover      request -> tasks, on the class that they are for
                       resolve       a task that waited for others -> the task to tune
                       searcher      proposes candidates, and hears their results
                       build         candidate -> artifact, in parallel on every core that is not timing
                       bench         checks and times artifacts, owning the device
farm pull-database     export        winners -> files

A child is forked from a process that has imported `preload`, serves many calls, and may be killed at any time.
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
from farm.records.types import Candidate, Check, Toolchain, Trial, Workload
from farm.tuners.entry import Entry
from farm.tuners.sources import Sources


@dataclass(frozen=True)
class Request:
    """A part of an entry, usually one shape, whose tasks a worker can discover."""

    name: str
    shape: Json
    spec: Json


@dataclass(frozen=True)
class Site:
    """Where a child runs. Its threads, cores and GPU are already set: torch, TVM and "cuda" need no more."""

    hardware: HardwareClass
    root: Path  # the campaign's folder, on this node
    scratch: Path  # shared by this node's children for this class, and removed when the campaign ends


@dataclass(frozen=True)
class Case:
    """One input that a task's candidates must be right on, and are timed on."""

    inputs: str  # names that input, and stays the same when the user edits code or the reference
    check: Literal["reference", "agreement"]
    digest: str  # changes with the input or with what decides the right answer, never with the candidates
    spec: Json
    weight: float = 1.0  # how often it runs


@dataclass(frozen=True)
class Task:
    """Tasks with equal workload keys are tuned once: the driver joins their cases, stock and spaces."""

    workload: Workload  # its tuner may be one that the discovering tuner `uses`
    cases: tuple[Case, ...]
    stock: tuple[Candidate, ...] = ()  # what the user gets with no farm; the best of them is always a finalist
    spaces: tuple[Json, ...] = ()  # what each entry asked to search; the searcher takes their union
    after: tuple[str, ...] = ()  # keys of workloads whose winners `resolve` needs
    default_trials: int | None = None  # with no budget in the campaign; None is the whole space
    build_seconds: float = 120
    has_set_timeout: bool = False  # else a candidate that is not stock and builds far slower than its peers gets less
    run_seconds: float = 30  # for each of load, check and one timing sample
    most_searchers: int = 1  # that may work on it at once; each hears every result, and heeds `Knowledge.seat`

    @property
    def weight(self) -> float:
        return sum(case.weight for case in self.cases)

    @property
    def check(self) -> Check:
        return {
            "kind": "reference" if all(case.check == "reference" for case in self.cases) else "agreement",
            "digest": digest(sorted(case.digest for case in self.cases)),
            "inputs": sorted({case.inputs for case in self.cases}),
        }


@dataclass(frozen=True)
class Knowledge:
    """What the database knows when a search starts, or restarts on another node."""

    trials: list[Trial] = field(default_factory=list)  # this task's own, under its present check
    seeds: list[Candidate] = field(default_factory=list)  # winners under other checks or toolchains, and imports
    related: list[Trial] = field(default_factory=list)  # of its family: other shapes, classes and toolchains
    budget: int | None = None  # the most trials that the task will have, those above included
    seat: tuple[int, int] = (0, 1)  # this searcher's number, and how many began together; later ones have no share


class Imported(NamedTuple):
    """Another tool's results. The trials are `unchecked`, and all their fields follow from the content."""

    workloads: list[Workload]
    trials: list[Trial]
    problems: list[str]  # "FILE:LINE: cause" for each line that was left out


class Searcher(Protocol):
    def propose(self, count: int) -> list[Candidate] | None:
        """Up to `count` candidates, neither tried nor pending: the stock and the valid seeds first.

        Called again before the results are in. [] means nothing for now, None that the space has ended.
        """

    def observe(self, trials: list[Trial]) -> None: ...


class Kernel(Protocol):
    def check(self) -> None:
        """Runs every case on poisoned outputs. Raises a farm.measure.outcomes error."""

    def time(self) -> float:
        """One sample, in microseconds: the weighted mean over the cases. It should take a few milliseconds."""


class Bench(ABC):
    """One task's inputs and expected outputs, on the device. An error in making one fails the task."""

    cache: Literal["warm", "cold"] = "warm"

    @abstractmethod
    def load(self, candidate: Candidate, artifact: Any) -> Kernel: ...

    def baseline(self) -> tuple[str, Callable[[], float]] | None:
        """The name of what the user would run instead, and its `Kernel.time`. None means the best stock candidate."""
        return None

    def needs_witnesses(self) -> bool:
        """While this holds, the worker passes the stock candidates to `witness`, each once per node.

        A witness may crash the child, so testimony is kept in `Site.scratch`. One that fails abstains. If the
        stock runs out first, `Kernel.check` decides from those that ran, or raises UncheckableError.
        """
        return False

    def witness(self, candidate: Candidate, artifact: Any) -> None:
        raise NotImplementedError


class Tuner(ABC):
    """`farm/tuners/NAME/tuner.py` defines one as `TUNER`. Importing that module imports no framework."""

    name: ClassVar[str]
    entries: ClassVar[Mapping[str, type[Entry]]]  # by the campaign key that marks such an entry
    kinds: ClassVar[tuple[Kind, ...]]
    uses: ClassVar[tuple[str, ...]] = ()  # other tuners, for which `discover` also returns tasks
    formats: ClassVar[tuple[str, ...]] = ()  # other tools' files that `export_as` writes

    @abstractmethod
    def plan(self, entry: Any, sources: Sources) -> list[Request]:
        """Runs no user code and imports no framework. Raises InputError; the caller adds the entry's place."""

    @abstractmethod
    def toolchain(self, hardware: HardwareClass) -> Toolchain:
        """The installed versions that shape this tuner's code. Quick, and touches no GPU."""

    def environment(self, hardware: HardwareClass) -> dict[str, str]:
        """Variables that must be set before `preload`."""
        return {}

    @abstractmethod
    def preload(self, hardware: HardwareClass) -> None:
        """Imports what is slow to import. It is forked afterwards, so it starts no thread pool and no CUDA."""

    @abstractmethod
    def discover(self, request: Request, site: Site) -> list[Task]:
        """Raises InputError where the entry is at fault."""

    def resolve(self, task: Task, winners: Mapping[str, Winner], site: Site) -> Task:
        """Called once the tasks in `task.after` have ended; one that has no winner is absent."""
        return task

    @abstractmethod
    def searcher(self, task: Task, knowledge: Knowledge, site: Site) -> Searcher: ...

    @abstractmethod
    def build(self, task: Task, candidate: Candidate, site: Site) -> Any:
        """An artifact for `Bench.load` on the same node. Any error is a build_error, unless it names its outcome."""

    @abstractmethod
    def bench(self, task: Task, site: Site) -> Bench: ...

    def revive(self, workload: Workload, winner: Candidate, site: Site) -> Task | None:
        """The task for a pulled winner, where its definition is enough; `farm verify` needs no campaign then."""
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
        """Writes one of `formats` into the empty folder `to`; nothing, if no winner fits it."""
        raise NotImplementedError

    def read_foreign(self, path: Path) -> Imported | None:
        """For `farm merge`: the results that a stock tuner left in `path`, or None if it is no such folder."""
        return None
