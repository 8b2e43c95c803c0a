"""Chooses the heuristics that a pull takes, and renders them as files of the pulled folder."""

import json
import re
from collections.abc import Sequence

from farm.canonical import Json, digest
from farm.database.store import Store
from farm.database.task_results import Selection, known_class
from farm.learning.datasets import TrainingSet, training_sets
from farm.runtime.folder import PulledSection
from farm.runtime.heuristics.model import MODEL_FORMAT
from farm.runtime.heuristics.pulled import FOLDER
from farm.runtime.heuristics.subjects import AUTOHEURISTIC

KIND = "heuristic"  # the kind of record that holds a model

ModelKey = tuple[str, str, str]  # the subject's key, the class, and the toolchain's digest


def model_key(training_set: TrainingSet) -> ModelKey:
    return training_set.subject.key, training_set.hardware, digest(training_set.toolchain)


def newest_records(store: Store) -> dict[ModelKey, Json]:
    """Returns the newest unrevoked record of each model.

    Withheld records count, so that a newer record that was withheld withdraws an older model.
    """
    revoked = {named for each in store.records_of_kind("revocation") for named in each.get("records", ())}
    records = [each for each in store.records_of_kind(KIND) if each.get("format") == MODEL_FORMAT]
    ordered = sorted((each for each in records if each["id"] not in revoked), key=lambda each: each["time"])
    return {(each["subject"], each["hardware"], digest(each["toolchain"])): each for each in ordered}


def heuristic_files(
    store: Store, sections: Sequence[PulledSection], classes: Sequence[str], stock_only: Sequence[str], notes: list[str]
) -> dict[str, bytes]:
    """Returns the contents of the heuristics' files, by their paths in the pulled folder.

    It takes the models for the sections' classes and toolchains, and those learned from AutoHeuristic's logs for
    `classes`. A model that is stale, or whose tuner is in `stock_only`, is left out, with a line added to `notes`.
    """
    records = {key: each for key, each in newest_records(store).items() if _is_wanted(each, sections, classes)}
    if not records:
        return {}
    names, hardware = ([record[field] for record in records.values()] for field in ("name", "hardware"))
    current = {model_key(each): each for each in training_sets(store, Selection(names, hardware))}
    files = {}
    for key, record in sorted(records.items(), key=lambda item: item[1]["time"]):
        problem = "it may choose widened configs" if record["tuner"] in stock_only else None
        if problem := problem or _why_stale(record, current.get(key)):
            notes.append(f"left out the heuristic for {record['name']} on {record['hardware']}: {problem}")
            continue
        name = f"{record['hardware']}/{FOLDER}/{file_stem(record['name'])}-{digest(record['subject'])[:8]}.json"
        files[name] = f"{json.dumps(record, indent=1, sort_keys=True)}\n".encode()
    return files


def file_stem(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)[:100] or "_"


def _is_wanted(record: Json, sections: Sequence[PulledSection], classes: Sequence[str]) -> bool:
    """Tells whether a model is published and matches what is being pulled."""
    if record["withheld"] or not (hardware := known_class(record["hardware"])):
        return False
    if record["tuner"] == AUTOHEURISTIC:
        capabilities = {each.capability for each in map(known_class, classes) if each and each.kind == "cuda"}
        return hardware.capability in capabilities or any(map(hardware.matches, classes))
    wanted = (hardware, record["tuner"], record["toolchain"])
    return any((section.hardware, section.tuner, section.toolchain) == wanted for section in sections)


def _why_stale(record: Json, training_set: TrainingSet | None) -> str | None:
    """Returns how later records discredit a model, or None if they do not. `training_set` is the current one."""
    if training_set is None or sum(time <= record["until"] for time in training_set.trials.values()) < record["trials"]:
        return "it learned from trials that are revoked or missing; run `farm learn` again"
    if training_set.barred & set(map(digest, record["model"]["configs"])):
        return "one of its configs has since been found wrong, or revoked; run `farm learn` again"
    return None
