"""Defines what a campaign reports to its user, while it runs and when it has ended."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

from farm.canonical import Json
from farm.measure.gains import Gain, Role, Total, WeightedGain, counted, totals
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
    weight: float = 1.0  # how often it runs
    role: Role = "kernel"
    gain: Gain | None = None  # once it is done
    search: str | None = None  # how that ended, as `farm.driver.budget.SearchEnd` says
    busy_trials: int = 0  # of this run, which were timed while something else used the device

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

    @property
    def totals(self) -> list[Total]:
        """Returns what the winners gain on each class."""
        return totals(
            WeightedGain(each.id.hardware, each.role, each.gain, each.weight) for each in self.tasks if each.gain
        )

    @property
    def searches(self) -> dict[str, int]:
        """Counts the tasks that have a winner by how their search ended."""
        return dict(Counter(task.search for task in self.tasks if task.search and task.gain))

    @property
    def busy(self) -> dict[str, int]:
        """Counts the winners' finals, and this run's trials, that were timed while something else used the device."""
        finals = sum(task.gain.is_busy for task in self.tasks if task.gain)
        return {"finals": finals, "trials": sum(task.busy_trials for task in self.tasks)}

    def findings(self) -> list[str]:
        """Returns sentences on what was gained, and on how far that can be trusted."""
        searches, of_all = self.searches, f"of {counted(len(self.tasks), 'task')}"
        lines = [total.describe() for total in self.totals]
        left_out = sum(task.role != "part" and not (task.gain and task.gain.speedup) for task in self.tasks)
        if lines and left_out:
            lines.append(f"That leaves out {counted(left_out, 'task')} with no winner or no baseline.")
        if count := searches.get("unsearched"):
            lines.append(
                f"The budget was too small to search {count} {of_all}: little or nothing but the defaults was tried. "
                "Give the campaign more `minutes` or `trials`."
            )
        if count := searches.get("unfinished"):
            lines.append(f"The search of {count} {of_all} had not converged, so a larger budget may gain more.")
        if searches and searches.keys() <= {"converged", "exhausted"}:
            lines.append("Every winner's search converged, or its tuner had nothing more to try.")
        if any((busy := self.busy).values()):
            timed = " and ".join(filter(None, [counted(busy["finals"], "final"), counted(busy["trials"], "trial")]))
            lines.append(f"Something else was using the device during {timed}, whose times are less certain.")
        return lines

    def as_json(self) -> Json:
        counts = {"measured": self.measured, "reused": self.reused, "outcomes": self.outcomes}
        results = {"gains": list(map(asdict, self.totals)), "searches": self.searches, "busy": self.busy}
        return counts | {"seconds": round(self.seconds, 2)} | results

    def as_stored(self) -> Json:
        """Returns what the database keeps of it, from which MLflow's page is written."""
        tasks = [{"task": task.id, "weight": task.weight, "search": task.search} for task in self.tasks]
        return self.as_json() | {"findings": self.findings(), "failures": self.failures, "tasks": tasks}
