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
from farm.runtime.own_files import add_files


def export_logs(training_sets: Iterable[TrainingSet], out: Path) -> list[Path]:
    """Writes OUT/CLASS/NAME.txt for each training set that has observations, and returns the paths.

    Where several versions of a kernel, or several toolchains, share a name, a short digest follows it. Raises
    InputError if that would replace a log that farm did not write, or that has been added to.
    """
    timed = [each for each in training_sets if any(group.observations for _, group in each.shapes)]
    name_counts = Counter((each.hardware, file_stem(each.subject.name)) for each in timed)
    logs = {}
    for training_set in timed:
        stem = file_stem(training_set.subject.name)
        if name_counts[training_set.hardware, stem] > 1:
            stem += f"-{digest([training_set.subject, training_set.toolchain])[:8]}"
        logs[f"{training_set.hardware}/{stem}.txt"] = _log_text(training_set).encode()
    if logs:
        add_files(out, logs)
    return [out / name for name in logs]


def _log_text(training_set: TrainingSet) -> str:
    """Returns a line of JSON metadata, a CSV header, and a row for each shape and config.

    Times are in milliseconds, and infinite for a config that failed.
    """
    shapes = [
        (_features(training_set, workload, group.context), group.observations)
        for workload, group in training_set.shapes
    ]
    names = list(dict.fromkeys(name for features, _ in shapes for name in features))
    numerical = [name for name in names if all(is_number(features.get(name)) for features, _ in shapes)]
    capability = parse_class(training_set.hardware).capability
    metadata = {
        "shared_memory": autoheuristic_names.SHARED_MEMORY.get(capability, 0),
        "device_capa": list(capability),
        "name": training_set.subject.name,
        "numerical_features": numerical,
        "categorical_features": [name for name in names if name not in numerical],
    }
    lines = [json.dumps(metadata | training_set.metadata), ",".join([*names, "choice", "feedback"])]
    for features, observations in shapes:
        cells = [autoheuristic_names.csv_cell(features.get(name)) for name in names]
        for candidate, microseconds in observations:
            if choice := autoheuristic_names.choice_name(training_set.subject, candidate):
                lines.append(",".join([*cells, choice, f"{microseconds / 1000:.12g}" if microseconds else "inf"]))
    return "\n".join(lines) + "\n"


def _features(training_set: TrainingSet, workload: Workload, context: Context) -> Json:
    """Returns one shape's columns. For `mm` they are Inductor's own, and an imported log keeps its order."""
    if training_set.subject == autoheuristic_names.MM:
        return autoheuristic_names.mm_features(workload["definition"]["gemm"])
    return {name: context[name] for name in workload["definition"].get("columns", context)}
