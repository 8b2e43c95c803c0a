"""Writes trials as the logs of PyTorch's AutoHeuristic."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from farm.canonical import Json, digest
from farm.hardware.classes import parse_class
from farm.learning.datasets import TrainingSet
from farm.learning.pulling import file_stem
from farm.records.types import Workload
from farm.runtime.heuristics import autoheuristic_names
from farm.runtime.heuristics.features import Context, is_number


def export_logs(lessons: Iterable[TrainingSet], out: Path) -> list[Path]:
    """OUT/CLASS/NAME.txt. Where versions of a kernel or toolchains share a name, a key follows it."""
    timed = [lesson for lesson in lessons if any(group.observations for _, group in lesson.shapes)]
    namesakes = Counter((lesson.hardware, file_stem(lesson.subject.name)) for lesson in timed)
    written = []
    for lesson in timed:
        stem = file_stem(lesson.subject.name)
        if namesakes[lesson.hardware, stem] > 1:
            stem += f"-{digest([lesson.subject, lesson.toolchain])[:8]}"
        written.append(out / lesson.hardware / f"{stem}.txt")
        written[-1].parent.mkdir(parents=True, exist_ok=True)
        written[-1].write_text(_log(lesson))
    return written


def _log(lesson: TrainingSet) -> str:
    shapes = [(_features(lesson, workload, group.context), group.observations) for workload, group in lesson.shapes]
    names = list(dict.fromkeys(name for features, _ in shapes for name in features))
    numerical = [name for name in names if all(is_number(features.get(name)) for features, _ in shapes)]
    capability = parse_class(lesson.hardware).capability
    metadata = {
        "shared_memory": autoheuristic_names.SHARED_MEMORY.get(capability, 0),
        "device_capa": list(capability),
        "name": lesson.subject.name,
        "numerical_features": numerical,
        "categorical_features": [name for name in names if name not in numerical],
    }
    lines = [json.dumps(metadata | lesson.metadata), ",".join([*names, "choice", "feedback"])]
    for features, observations in shapes:
        cells = [autoheuristic_names.cell(features.get(name)) for name in names]
        for candidate, microseconds in observations:
            if choice := autoheuristic_names.choice_name(lesson.subject, candidate):
                lines.append(",".join([*cells, choice, f"{microseconds / 1000:.12g}" if microseconds else "inf"]))
    return "\n".join(lines) + "\n"


def _features(lesson: TrainingSet, workload: Workload, context: Context) -> Json:
    if lesson.subject == autoheuristic_names.MM:
        return autoheuristic_names.mm_features(workload["definition"]["gemm"])
    return {name: context[name] for name in workload["definition"].get("columns", context)}
