"""What a campaign tells its user, while it runs and when it has ended."""

from collections import Counter
from dataclasses import dataclass, field

from farm.canonical import Json
from farm.records.types import TaskId


@dataclass(frozen=True)
class TaskReport:
    id: TaskId
    label: str
    stage: str
    reused: int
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
    name: str
    slots: int
    busy: int


@dataclass(frozen=True)
class Progress:
    tasks: list[TaskReport]
    classes: list[ClassReport]
    discovering: int
    missing: list[str]  # hardware that the campaign names and the cluster lacks
    given_up: list[str] = field(default_factory=list)  # nodes, each with why


@dataclass
class Summary:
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
