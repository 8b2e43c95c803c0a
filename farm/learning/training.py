"""Trains and validates a model for each training set, and stores it as a record of kind "heuristic"."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial

from farm.canonical import Json, digest
from farm.database.store import Store
from farm.database.task_results import Selection
from farm.learning.datasets import TrainingSet, training_sets
from farm.learning.distill import fit
from farm.learning.pulling import KIND, model_key, newest_records
from farm.learning.slowdowns import SlowdownMatrix
from farm.learning.validation import beats_fixed, best_fixed_regret, cross_validate, summarise
from farm.records.types import Candidate, stamp
from farm.runtime.folder import describe_toolchain
from farm.runtime.heuristics.features import is_number
from farm.runtime.heuristics.model import MODEL_FORMAT, leaves

MIN_SHAPES = 8

_LEARNER_VERSION = 2  # raise it when the same trials would give another model


@dataclass(frozen=True)
class TrainingResult:
    """Holds the outcome of `farm learn` for one training set."""

    training_set: TrainingSet
    record: Json | None  # None if there was too little data
    problem: str | None  # why nothing is published
    run: str | None = None  # the run that logs the record to MLflow, if the record is new


def learn(store: Store, selection: Selection, *, max_leaves: int, max_slowdown: float) -> Iterator[TrainingResult]:
    """Trains a model for each selected kernel, class and toolchain, and yields the results as they come.

    A record's `evidence` is a digest of all that it was trained from. While that is unchanged, the record is reused.
    """
    newest = newest_records(store)
    for training_set in training_sets(store, selection):
        trials, barred = sorted(training_set.trials), sorted(training_set.barred)
        evidence = digest([_LEARNER_VERSION, trials, barred, max_leaves, max_slowdown])
        record, run = newest.get(model_key(training_set)), None
        if not record or record["evidence"] != evidence:
            matrix = SlowdownMatrix.from_groups([group for _, group in training_set.shapes])
            if len(matrix.contexts) < MIN_SHAPES:
                yield TrainingResult(training_set, None, _what_to_collect(training_set, len(matrix.contexts)))
                continue
            # The new record must be the newest, even if the old one came from a machine whose clock is ahead.
            earliest = record["time"] + 0.001 if record else 0
            record = _train(training_set, matrix, max_leaves, max_slowdown) | {"evidence": evidence}
            record["time"] = max(record["time"], earliest)
            run = _store_record(store, record)
        yield TrainingResult(training_set, record, record["withheld"], run)


def _train(training_set: TrainingSet, matrix: SlowdownMatrix, max_leaves: int, max_slowdown: float) -> Json:
    """Fits and cross-validates a model, and returns its record.

    One that is no better than a fixed config is withheld.
    """
    learner = partial(fit, max_leaves=max_leaves, max_slowdown=max_slowdown)
    model, shape_scores = learner(matrix), cross_validate(matrix, learner)
    summary, fixed = summarise(shape_scores), best_fixed_regret(matrix)
    validation = {
        "regret": summary["top_1"],
        "regret_top_5": summary["top_5"],
        "worst": summary["worst"],
        "coverage": summary["answered"],
        "measured": summary["measured"],
        "fixed_regret": fixed,
        "shapes": len(matrix.contexts),
        "configs": len(matrix.configs),
        "leaves": len(list(leaves(model.tree))),
    }
    withheld = None
    if validation["leaves"] == 1 or not beats_fixed(shape_scores, matrix):
        withheld = "it is no better than the best fixed config, beyond what chance explains"
    return {
        **stamp(),
        "kind": KIND,
        "format": MODEL_FORMAT,
        "tuner": training_set.subject.tuner,
        "subject": training_set.subject.key,
        "name": training_set.subject.name,
        "hardware": training_set.hardware,
        "toolchain": training_set.toolchain,
        "metadata": training_set.metadata,
        "model": asdict(model),
        "oversized": [config for config in model.configs if digest(config) in training_set.oversized],
        "spans": _spans(training_set, model.configs),
        "validation": validation,
        "withheld": withheld,
        "trials": len(training_set.trials),
        "until": max(training_set.trials.values()),
    }


def _spans(training_set: TrainingSet, configs: list[Candidate]) -> list[Json]:
    """Returns, for each config, the minimum and maximum of each number over the shapes where it passed its check."""
    spans: dict[str, Json] = defaultdict(dict)
    for _, group in training_set.shapes:
        numbers: Json = {name: value for name, value in group.context.items() if is_number(value)}
        for span in (spans[digest(config)] for config, time in group.observations if time):
            for name, value in numbers.items():
                seen = [value, *span.get(name, ())]
                span[name] = [min(seen), max(seen)]
    return [spans[digest(config)] for config in configs]


def _store_record(store: Store, record: Json) -> str:
    """Adds the record to the database under a run of its own, and returns that run's id."""
    details = {key: record[key] for key in ("name", "tuner", "hardware")}
    details |= {"toolchain": describe_toolchain(record["toolchain"]), "published": not record["withheld"]}
    run = store.start_run(f"learn {record['name']} on {record['hardware']}", details, kind="heuristic")
    store.add([record], run=run)
    store.end_run(run, "finished", record["validation"])
    return run


def _what_to_collect(training_set: TrainingSet, usable: int) -> str:
    """Tells the user what data is missing. `usable` counts the shapes that compare two or more common configs."""
    shapes = len(training_set.shapes)
    if shapes < MIN_SHAPES:
        return (
            f"too little data: {shapes} of at least {MIN_SHAPES} shapes. Collect {MIN_SHAPES - shapes} more, "
            "or better 30, as with `sample: {count: 30, ranges: {SIZE: {from: 64, to: 8192, multiple_of: 16}}}` "
            "in the campaign's entry; the sizes must be in the kernel's autotune key"
        )
    count = len(training_set.barred)
    barred = f"; {count} configs were wrong, crashed or are revoked" if count else ""
    return (
        f"too little data: only {usable} of {shapes} shapes have times for two or more common configs{barred}. "
        "Collect them with a `space` and `common: 16` in the campaign's entry"
    )
