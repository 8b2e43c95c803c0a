"""Gathers what the database knows about each kernel or operator, on each class and toolchain."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from statistics import median

from farm.canonical import Json, digest
from farm.database.store import Store
from farm.database.task_results import Selection, known_class
from farm.records.history import History
from farm.records.types import TaskId, Toolchain, Trial, Workload
from farm.runtime.heuristics.subjects import AUTOHEURISTIC, LEARNABLE, Subject, situate
from farm.tuners.space import Group

_UNSAFE = ("crash", "run_error")
_OVERSIZED = ("out_of_resources", "build_error")


@dataclass
class TrainingSet:
    subject: Subject
    hardware: str
    toolchain: Toolchain
    barred: set[str]  # keys of the configs that were wrong, crashed or are revoked, on any device of its kind
    shapes: list[tuple[Workload, Group]] = field(default_factory=list)  # with no barred config
    oversized: set[str] = field(default_factory=set)
    trials: dict[str, float] = field(default_factory=dict)  # the time of each unrevoked one, by its id

    @property
    def metadata(self) -> Json:
        return dict(self.shapes[0][0]["definition"].get("metadata", {})) if self.shapes else {}


def training_sets(store: Store, selection: Selection) -> Iterator[TrainingSet]:
    """The selection picks kernels, by their own names or a workload's, and classes. All of their shapes count."""
    tasks = store.tasks(Selection(tuners=LEARNABLE))
    workloads = store.workloads(task.workload for task in tasks)
    by_subject: dict[tuple[Subject, str], list[tuple[TaskId, Json]]] = defaultdict(list)
    for task in tasks:
        situation = situate(workloads[task.workload]) if task.workload in workloads else None
        if situation and (hardware := known_class(task.hardware)):
            by_subject[situation[0], hardware.kind].append((task, situation[1]))
    on_hardware, named = (set(store.tasks(each)) for each in (replace(selection, workloads=()), selection))
    for (subject, _), members in sorted(by_subject.items()):
        chosen = on_hardware if subject.name in selection.workloads else named
        if wanted := {(task.hardware, task.toolchain) for task, _ in members if task in chosen}:
            yield from _lessons_of(subject, members, wanted, store, workloads)


def _lessons_of(
    subject: Subject,
    members: list[tuple[TaskId, Json]],
    wanted: set[tuple[str, str]],
    store: Store,
    workloads: dict[str, Workload],
) -> list[TrainingSet]:
    barred: set[str] = set()
    found: dict[tuple[str, str], TrainingSet] = {}
    for task, context in members:
        history = store.history(task)
        if not (trials := _current_trials(history, subject)):
            continue
        barred |= history.barred(trials[-1]["check"])
        barred |= {digest(trial["candidate"]) for trial in trials if trial["outcome"] in _UNSAFE}
        if (place := (task.hardware, task.toolchain)) in wanted:
            lesson = found.setdefault(place, TrainingSet(subject, task.hardware, trials[0]["toolchain"], barred))
            lesson.shapes.append((workloads[task.workload], _group(context, trials)))
            lesson.oversized |= {digest(trial["candidate"]) for trial in trials if trial["outcome"] in _OVERSIZED}
            lesson.trials |= {trial["id"]: trial["time"] for trial in history.trials}
    for lesson in found.values():
        lesson.shapes = [
            (workload, Group(group.context, [each for each in group.observations if digest(each[0]) not in barred]))
            for workload, group in lesson.shapes
        ]
    return [found[place] for place in sorted(found)]


def _current_trials(history: History, subject: Subject) -> list[Trial]:
    """Those under the newest check, so that all were timed on the same inputs. Only logs may be unchecked."""
    trials = [each for each in history.trials if each["check"]["kind"] != "unchecked" or subject.tuner == AUTOHEURISTIC]
    return [trial for trial in trials if trial["check"]["digest"] == trials[-1]["check"]["digest"]]


def _group(context: Json, trials: list[Trial]) -> Group:
    candidates = {digest(trial["candidate"]): trial["candidate"] for trial in trials}
    times = defaultdict(list)
    for trial in trials:
        if trial["outcome"] == "ok" and trial["microseconds"]:
            times[digest(trial["candidate"])].append(trial["microseconds"] / trial.get("slowdown", 1.0))
    return Group(context, [(each, median(times[key]) if times[key] else None) for key, each in candidates.items()])
