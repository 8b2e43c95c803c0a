"""Which heuristics a pull takes, as files."""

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

KIND = "heuristic"

Place = tuple[str, str, str]  # keys of the subject, the class and the toolchain


def place_of(lesson: TrainingSet) -> Place:
    return lesson.subject.key, lesson.hardware, digest(lesson.toolchain)


def newest_records(store: Store) -> dict[Place, Json]:
    """A newer record that was withheld withdraws an older model."""
    revoked = {named for each in store.records_of_kind("revocation") for named in each.get("records", ())}
    records = [each for each in store.records_of_kind(KIND) if each.get("format") == MODEL_FORMAT]
    ordered = sorted((each for each in records if each["id"] not in revoked), key=lambda each: each["time"])
    return {(each["subject"], each["hardware"], digest(each["toolchain"])): each for each in ordered}


def heuristic_files(
    store: Store, sections: Sequence[PulledSection], classes: Sequence[str], stock_only: Sequence[str], notes: list[str]
) -> dict[str, bytes]:
    """Those for the sections' classes and toolchains, and those learned from AutoHeuristic's logs for `classes`."""
    records = {place: each for place, each in newest_records(store).items() if _is_wanted(each, sections, classes)}
    if not records:
        return {}
    names, hardware = ([record[key] for record in records.values()] for key in ("name", "hardware"))
    current = {place_of(lesson): lesson for lesson in training_sets(store, Selection(names, hardware))}
    files = {}
    for place, record in sorted(records.items(), key=lambda item: item[1]["time"]):
        problem = "it may choose widened configs" if record["tuner"] in stock_only else None
        if problem := problem or _why_stale(record, current.get(place)):
            notes.append(f"left out the heuristic for {record['name']} on {record['hardware']}: {problem}")
            continue
        name = f"{record['hardware']}/{FOLDER}/{file_stem(record['name'])}-{digest(record['subject'])[:8]}.json"
        files[name] = f"{json.dumps(record, indent=1, sort_keys=True)}\n".encode()
    return files


def file_stem(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)[:100] or "_"


def _is_wanted(record: Json, sections: Sequence[PulledSection], classes: Sequence[str]) -> bool:
    if record["withheld"] or not (hardware := known_class(record["hardware"])):
        return False
    if record["tuner"] == AUTOHEURISTIC:
        capabilities = {each.capability for each in map(known_class, classes) if each and each.kind == "cuda"}
        return hardware.capability in capabilities or any(map(hardware.matches, classes))
    wanted = (hardware, record["tuner"], record["toolchain"])
    return any((section.hardware, section.tuner, section.toolchain) == wanted for section in sections)


def _why_stale(record: Json, lesson: TrainingSet | None) -> str | None:
    if lesson is None or sum(time <= record["until"] for time in lesson.trials.values()) < record["trials"]:
        return "it learned from trials that are revoked or missing; run `farm learn` again"
    if lesson.barred & set(map(digest, record["model"]["configs"])):
        return "one of its configs has since been found wrong, or revoked; run `farm learn` again"
    return None
