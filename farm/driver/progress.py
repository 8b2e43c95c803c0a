"""Defines what a campaign reports to its user, while it runs and when it has ended."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from farm.canonical import Json
from farm.records.types import TaskId


@dataclass(frozen=True)
class TaskReport:
    """Describes one task at one moment."""

    id: TaskId
    label: str
    stage: str  # one of the stages that `TaskRun` describes
    reused: int  # trials from earlier runs
    outcomes: dict[str, int]  # of this run's trials
    most_trials: int | None
    seconds_left: float  # infinite with no time limit
    microseconds: float  # the winner's, or the best so far; infinite with none
    baseline_microseconds: float | None  # rough until its final
    error: str | None
    slowdown: float  # of the reference kernel during its final

    @property
    def measured(self) -> int:
        return sum(self.outcomes.values())

    @property
    def trials(self) -> int:
        return self.reused + self.measured

    @property
    def has_ended(self) -> bool:
        return self.stage in ("done", "failed")


@dataclass(frozen=True)
class ClassReport:
    """Says how many slots a hardware class has, and how many of them have work."""

    name: str
    slots: int
    busy: int


@dataclass(frozen=True)
class Progress:
    """Describes a running campaign at one moment."""

    tasks: list[TaskReport]
    classes: list[ClassReport]
    discovering: int  # shapes whose tasks are not known yet, counted once for each class and toolchain
    missing: list[str]  # hardware that the campaign names and the cluster lacks
    given_up: list[str] = field(default_factory=list)  # a message for each node or entry that could not be used
    waits: list[str] = field(default_factory=list)  # a message for each thing that it needs and others hold


# It is given a function, since describing every task is too slow to do on each turn of the driver's loop.
ProgressListener = Callable[[Callable[[], Progress]], None]


@dataclass
class Summary:
    """Describes a campaign that has ended. `farm.tune` returns it."""

    tasks: list[TaskReport]
    seconds: float
    failures: list[str]  # work that ended with no winner, and why
    notes: list[str] = field(default_factory=list)
    link: str | None = None  # to the campaign's MLflow run

    @property
    def measured(self) -> int:
        return sum(self.outcomes.values())

    @property
    def reused(self) -> int:
        return sum(task.reused for task in self.tasks)

    @property
    def outcomes(self) -> dict[str, int]:
        return dict(sum((Counter(task.outcomes) for task in self.tasks), Counter()))

    def as_json(self) -> Json:
        seconds = round(self.seconds, 2)
        return {"measured": self.measured, "reused": self.reused, "outcomes": self.outcomes, "seconds": seconds}
