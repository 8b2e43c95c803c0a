"""Gathers the database's trials into a training set for each kernel or operator, class and toolchain."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from statistics import median

from farm.canonical import Json, digest
from farm.database.store import Store
from farm.database.task_results import Selection, known_class
from farm.records.history import History
from farm.records.types import TaskId, Toolchain, Trial, Workload, slowdown_of
from farm.runtime.heuristics.subjects import AUTOHEURISTIC, LEARNABLE, Subject, subject_and_context
from farm.tuners.space import Group

_UNSAFE_OUTCOMES = ("crash", "run_error")
_OVERSIZED_OUTCOMES = ("out_of_resources", "build_error")


@dataclass
class TrainingSet:
    """Holds what was measured for one kernel or operator on one class and toolchain, over all of its shapes."""

    subject: Subject
    hardware: str
    toolchain: Toolchain
    barred: set[str]  # digests of the configs that were wrong, crashed or are revoked, on any device of this kind
    shapes: list[tuple[Workload, Group]] = field(default_factory=list)  # barred configs are left out
    oversized: set[str] = field(default_factory=set)  # digests of those that did not build or fit, at some shape
    trials: dict[str, float] = field(default_factory=dict)  # the timestamp of each unrevoked trial, by its id

    @property
    def metadata(self) -> Json:
        """Returns the metadata of the AutoHeuristic logs that the shapes came from, if any."""
        return dict(self.shapes[0][0]["definition"].get("metadata", {})) if self.shapes else {}


def training_sets(store: Store, selection: Selection) -> Iterator[TrainingSet]:
    """Yields a training set for each kernel, class and toolchain that the selection matches.

    A kernel matches by its own name or by that of any of its workloads. Its training set then has all of its shapes.
    """
    tasks = store.tasks(Selection(tuners=LEARNABLE))
    workloads = store.workloads(task.workload for task in tasks)
    by_subject: dict[tuple[Subject, str], list[tuple[TaskId, Json]]] = defaultdict(list)
    for task in tasks:
        described = subject_and_context(workloads[task.workload]) if task.workload in workloads else None
        if described and (hardware := known_class(task.hardware)):
            subject, context = described
            by_subject[subject, hardware.kind].append((task, context))
    on_hardware = set(store.tasks(replace(selection, workloads=())))
    named = set(store.tasks(selection))
    for (subject, _), tasks_with_context in sorted(by_subject.items()):
        chosen = on_hardware if subject.name in selection.workloads else named
        if wanted := {(task.hardware, task.toolchain) for task, _ in tasks_with_context if task in chosen}:
            yield from _subject_training_sets(subject, tasks_with_context, wanted, store, workloads)


def _subject_training_sets(
    subject: Subject,
    tasks_with_context: list[tuple[TaskId, Json]],
    wanted: set[tuple[str, str]],
    store: Store,
    workloads: dict[str, Workload],
) -> list[TrainingSet]:
    """Builds one subject's training sets for the `wanted` pairs of class and toolchain digest.

    It reads the tasks of the other classes and toolchains too, since a config that failed there is barred here.
    """
    barred: set[str] = set()
    found: dict[tuple[str, str], TrainingSet] = {}
    for task, context in tasks_with_context:
        history = store.history(task)
        if not (trials := _current_trials(history, subject)):
            continue
        barred |= history.unservable(history.deciding_final())
        barred |= {digest(trial["candidate"]) for trial in trials if trial["outcome"] in _UNSAFE_OUTCOMES}
        if history.is_disputed():  # any of its configs may be among the wrong ones
            barred |= {digest(trial["candidate"]) for trial in trials}
        if (target := (task.hardware, task.toolchain)) in wanted:
            training_set = found.setdefault(target, TrainingSet(subject, task.hardware, trials[0]["toolchain"], barred))
            training_set.shapes.append((workloads[task.workload], _median_times(context, trials)))
            training_set.oversized |= {
                digest(trial["candidate"]) for trial in trials if trial["outcome"] in _OVERSIZED_OUTCOMES
            }
            training_set.trials |= {trial["id"]: trial["time"] for trial in history.trials}
    for training_set in found.values():
        training_set.shapes = [
            (workload, Group(group.context, [each for each in group.observations if digest(each[0]) not in barred]))
            for workload, group in training_set.shapes
        ]
    return [found[target] for target in sorted(found)]


def _current_trials(history: History, subject: Subject) -> list[Trial]:
    """Returns the trials made under the check of the deciding final, or else the newest, so that all are alike.

    Unchecked trials count only if they come from AutoHeuristic's logs.
    """
    trials = [each for each in history.trials if each["check"]["kind"] != "unchecked" or subject.tuner == AUTOHEURISTIC]
    final = history.deciding_final()
    return [trial for trial in trials if trial["check"]["digest"] == (final or trials[-1])["check"]["digest"]]


def _median_times(context: Json, trials: list[Trial]) -> Group:
    """Returns each config's median time at one shape, or None for a config that never ran correctly.

    A time that was taken on a disturbed device is first divided by the slowdown that its trial records.
    """
    candidates = {digest(trial["candidate"]): trial["candidate"] for trial in trials}
    times = defaultdict(list)
    for trial in trials:
        if trial["outcome"] == "ok" and trial["microseconds"]:
            times[digest(trial["candidate"])].append(trial["microseconds"] / slowdown_of(trial))
    return Group(context, [(each, median(times[key]) if times[key] else None) for key, each in candidates.items()])
