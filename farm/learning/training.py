"""`farm learn`: trains and validates a model for each lesson, and keeps the result as a record of kind "heuristic"."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial

from farm.canonical import Json, digest
from farm.database.store import Store
from farm.database.task_results import Selection
from farm.learning.datasets import TrainingSet, training_sets
from farm.learning.distill import fit
from farm.learning.pulling import KIND, newest_records, place_of
from farm.learning.slowdowns import Landscape
from farm.learning.validation import beats_fixed, best_fixed, cross_validate, scores
from farm.records.types import Candidate, stamp
from farm.runtime.folder import describe_toolchain
from farm.runtime.heuristics.features import is_number
from farm.runtime.heuristics.model import MODEL_FORMAT, nodes

FEWEST_SHAPES = 8

_LEARNER_VERSION = 2  # raise it when the same trials would give another model


@dataclass(frozen=True)
class Learned:
    lesson: TrainingSet
    record: Json | None  # None if there was too little data
    problem: str | None  # why nothing is published
    run: str | None = None  # in MLflow, if the record is new


def learn(store: Store, selection: Selection, *, most_leaves: int, max_slowdown: float) -> Iterator[Learned]:
    """A lesson whose trials have not changed keeps its record."""
    newest = newest_records(store)
    for lesson in training_sets(store, selection):
        evidence = digest([_LEARNER_VERSION, sorted(lesson.trials), sorted(lesson.barred), most_leaves, max_slowdown])
        record, run = newest.get(place_of(lesson)), None
        if not record or record["evidence"] != evidence:
            landscape = Landscape.of([group for _, group in lesson.shapes])
            if len(landscape.contexts) < FEWEST_SHAPES:
                yield Learned(lesson, None, _what_to_collect(lesson, len(landscape.contexts)))
                continue
            after = record["time"] + 0.001 if record else 0  # another machine's clock may be ahead
            record = _train(lesson, landscape, most_leaves, max_slowdown) | {"evidence": evidence}
            record["time"] = max(record["time"], after)
            run = _keep(store, record)
        yield Learned(lesson, record, record["withheld"], run)


def _train(lesson: TrainingSet, landscape: Landscape, most_leaves: int, max_slowdown: float) -> Json:
    learner = partial(fit, most_leaves=most_leaves, max_slowdown=max_slowdown)
    model, verdicts = learner(landscape), cross_validate(landscape, learner)
    found, fixed = scores(verdicts), best_fixed(landscape)
    validation = {
        "regret": found["top_1"],
        "regret_top_5": found["top_5"],
        "worst": found["worst"],
        "coverage": found["answered"],
        "measured": found["measured"],
        "fixed_regret": fixed,
        "shapes": len(landscape.contexts),
        "configs": len(landscape.configs),
        "leaves": sum("ranking" in node for node in nodes(model.tree)),
    }
    withheld = None
    if validation["leaves"] == 1 or not beats_fixed(verdicts, landscape):
        withheld = "it is no better than the best fixed config, beyond what chance explains"
    return {
        **stamp(),
        "kind": KIND,
        "format": MODEL_FORMAT,
        "tuner": lesson.subject.tuner,
        "subject": lesson.subject.key,
        "name": lesson.subject.name,
        "hardware": lesson.hardware,
        "toolchain": lesson.toolchain,
        "metadata": lesson.metadata,
        "model": asdict(model),
        "oversized": [config for config in model.configs if digest(config) in lesson.oversized],
        "spans": _spans(lesson, model.configs),
        "validation": validation,
        "withheld": withheld,
        "trials": len(lesson.trials),
        "until": max(lesson.trials.values()),
    }


def _spans(lesson: TrainingSet, configs: list[Candidate]) -> list[Json]:
    """For each config, the least and the most of each number at which it passed its check."""
    spans: dict[str, Json] = defaultdict(dict)
    for _, group in lesson.shapes:
        numbers: Json = {name: value for name, value in group.context.items() if is_number(value)}
        for span in (spans[digest(config)] for config, time in group.observations if time):
            for name, value in numbers.items():
                seen = [value, *span.get(name, ())]
                span[name] = [min(seen), max(seen)]
    return [spans[digest(config)] for config in configs]


def _keep(store: Store, record: Json) -> str:
    details = {key: record[key] for key in ("name", "tuner", "hardware")}
    details |= {"toolchain": describe_toolchain(record["toolchain"]), "published": not record["withheld"]}
    run = store.start_run(f"learn {record['name']} on {record['hardware']}", details, kind="heuristic")
    store.add([record], run=run)
    store.end_run(run, "finished", record["validation"])
    return run


def _what_to_collect(lesson: TrainingSet, usable: int) -> str:
    shapes = len(lesson.shapes)
    if shapes < FEWEST_SHAPES:
        return (
            f"too little data: {shapes} of at least {FEWEST_SHAPES} shapes. Collect {FEWEST_SHAPES - shapes} more, "
            "or better 30, as with `sample: {count: 30, ranges: {SIZE: {from: 64, to: 8192, multiple_of: 16}}}` "
            "in the campaign's entry; the sizes must be in the kernel's autotune key"
        )
    barred = f"; {len(lesson.barred)} configs were wrong, crashed or are revoked" if lesson.barred else ""
    return (
        f"too little data: only {usable} of {shapes} shapes have times for two or more common configs{barred}. "
        "Collect them with a `space` and `common: 16` in the campaign's entry"
    )
