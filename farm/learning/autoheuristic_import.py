"""Reads the logs of PyTorch's AutoHeuristic: a line of JSON metadata, a CSV header, and a row for each timed choice."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from farm.canonical import Json, digest
from farm.database.store import Store
from farm.database.task_results import Selection, known_class
from farm.errors import InputError
from farm.hardware.classes import HardwareClass, cuda_class
from farm.records.types import Trial, Workload
from farm.runtime.heuristics.subjects import AUTOHEURISTIC
from farm.tuners.protocol import Imported

_FIELDS = {
    "shared_memory": int,
    "device_capa": list,
    "name": str,
    "numerical_features": list,
    "categorical_features": list,
}
_MARKS = (b'"device_capa"', b'"numerical_features"', b'"categorical_features"')
_GPU_NAME = re.compile(r"(NVIDIA|Tesla|Quadro|GeForce)_")


def find_logs(path: Path) -> list[Path]:
    """A log, or those in a folder: one GPU's, or that of all GPUs. Quick where there is none."""
    files = [path] if path.is_file() else sorted([*path.glob("*.txt"), *path.glob("*/*.txt")])
    return [file for file in files if file.is_file() and _is_log(file)]


def read_logs(path: Path) -> Imported | None:
    """Raises InputError, naming the field, if a log's metadata is malformed or contradicts the rest of it."""
    imported = Imported([], [], [])
    for file in (files := find_logs(path)):
        _read(file, imported)
    return imported if files else None


def require_consistent(paths: Iterable[Path], store: Store) -> None:
    """Logs of one name and class must have the same metadata, as AutoHeuristic demands when it appends to one."""
    files = [file for path in paths for file in find_logs(path)]
    tasks = store.tasks(Selection(tuners=[AUTOHEURISTIC])) if files else []
    workloads = store.workloads(task.workload for task in tasks)
    stored = ((workloads[task.workload], task.hardware) for task in tasks if task.workload in workloads)
    known = {(each["name"], hardware): (each["definition"]["metadata"], store.name) for each, hardware in stored}
    for file in files:
        with file.open(encoding="utf-8-sig", errors="replace") as lines:
            metadata = _metadata(lines.readline(), f"{file}:1")
        earlier, origin = known.setdefault((metadata["name"], _hardware(file, metadata).name), (metadata, str(file)))
        _require_equal(metadata, earlier, str(file), origin)


def _is_log(file: Path) -> bool:
    with file.open("rb") as content:
        first = content.readline(1 << 16)
    return b'"kind"' not in first and b'"definition"' not in first and any(mark in first for mark in _MARKS)


def _read(file: Path, imported: Imported) -> None:
    lines = file.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    metadata = _metadata(lines[0], f"{file}:1")
    hardware, header = _hardware(file, metadata), _header(lines[1] if len(lines) > 1 else "", metadata, f"{file}:2")
    workloads: dict[str, Workload] = {}
    repeats: Counter[str] = Counter()
    for number, line in enumerate(lines[2:], 3):
        if line.startswith("{"):  # logs that were joined
            _require_equal(_metadata(line, f"{file}:{number}"), metadata, f"{file}:{number}", "its first line")
        elif line.endswith(",choice,feedback"):
            header = _header(line, metadata, f"{file}:{number}")
        elif line.strip():
            try:
                workload, choice, milliseconds = _row(line, header, metadata)
            except ValueError as error:
                imported.problems.append(f"{file}:{number}: {error}")
                continue
            workloads[workload["key"]] = workload
            content = digest([workload["key"], hardware.name, choice, str(milliseconds)])
            repeats[content] += 1
            identity = digest([content, repeats[content]])[:32]
            imported.trials.append(_trial(identity, workload, hardware, choice, milliseconds))
    imported.workloads.extend(workloads.values())


def _metadata(line: str, place: str) -> Json:
    try:
        metadata = json.loads(line)
    except (ValueError, RecursionError):
        metadata = None
    if not isinstance(metadata, dict):
        raise InputError(f"{place}: the AutoHeuristic metadata is torn, or not JSON")
    for name, kind in _FIELDS.items():
        value, item = metadata.get(name), int if name == "device_capa" else str
        if type(value) is not kind or (isinstance(value, list) and any(type(each) is not item for each in value)):
            raise InputError(f"{place}: the metadata's {name} is {'malformed' if name in metadata else 'missing'}")
    match metadata["device_capa"]:
        case [major, minor] if major >= 0 and 0 <= minor <= 9:
            return {name: metadata[name] for name in _FIELDS}
    raise InputError(f"{place}: the metadata's device_capa should be [major, minor], not {metadata['device_capa']}")


def _require_equal(metadata: Json, earlier: Json, place: str, origin: str) -> None:
    differences = [
        f"{name} is {metadata[name]}, but {earlier[name]} in {origin}"
        for name in _FIELDS
        if metadata[name] != earlier[name]
    ]
    if differences:
        raise InputError(f"{place}: inconsistent metadata for {metadata['name']}: {'; '.join(differences)}")


def _header(line: str, metadata: Json, place: str) -> list[str]:
    *features, choice, feedback = ["", *line.split(",")]
    if (choice, feedback) != ("choice", "feedback"):
        raise InputError(f"{place}: the header should end with choice,feedback")
    found, declared = Counter(features[1:]), Counter(metadata["numerical_features"] + metadata["categorical_features"])
    if odd := sorted((found - declared) + (declared - found)) or [name for name in found if found[name] > 1]:
        raise InputError(
            f"{place}: inconsistent metadata for {metadata['name']}: "
            f"the header disagrees with numerical_features and categorical_features about {', '.join(odd)}"
        )
    return features[1:]


def _hardware(file: Path, metadata: Json) -> HardwareClass:
    """A log names no GPU, but AutoHeuristic names its folder after one, and an export after its class."""
    folder, capability = file.absolute().parent.name, tuple(metadata["device_capa"])
    if named := known_class(folder):
        if named.capability != capability:
            raise InputError(f"{file}: inconsistent metadata: device_capa is {list(capability)}, in a folder {named}")
        return named
    return cuda_class(folder if _GPU_NAME.match(folder) else f"shared{metadata['shared_memory']}", capability)


def _row(line: str, header: list[str], metadata: Json) -> tuple[Workload, str, float]:
    cells = line.split(",")
    if len(cells) != len(header) + 2:
        raise ValueError(f"has {len(cells)} columns, not {len(header) + 2}")
    shape: Json = dict(zip(header, cells, strict=False))
    shape |= {name: _number(name, shape[name]) for name in metadata["numerical_features"]}
    milliseconds = math.inf if cells[-1] == "inf" else _number("feedback", cells[-1])
    if milliseconds <= 0:
        raise ValueError(f"feedback should be a time, not {cells[-1]}")
    workload = Workload(
        key=digest([AUTOHEURISTIC, metadata, shape]),
        tuner=AUTOHEURISTIC,
        name=metadata["name"],
        shape=shape,
        family=digest([AUTOHEURISTIC, metadata]),
        definition={"metadata": metadata, "columns": header},
    )
    return workload, cells[-2], milliseconds


def _number(name: str, text: str) -> Any:
    try:
        if math.isfinite(number := float(text)):
            return int(number) if number.is_integer() else number
    except ValueError:
        pass
    raise ValueError(f"{name} should be a number, not {text[:40]!r}")


def _trial(identity: str, workload: Workload, hardware: HardwareClass, choice: str, milliseconds: float) -> Trial:
    """Inductor logs an infinite time for a choice that it could not compile or load."""
    samples = [1000.0 * milliseconds] if math.isfinite(milliseconds) else []
    return Trial(
        id=identity,
        time=0,
        kind="trial",
        workload=workload["key"],
        tuner=AUTOHEURISTIC,
        name=workload["name"],
        shape=workload["shape"],
        hardware=hardware.name,
        toolchain={"torch": "imported"},
        check={"kind": "unchecked", "digest": "", "inputs": []},
        cache="cold",
        node="imported",
        device="",
        campaign="imported",
        candidate={"choice": choice},
        outcome="ok" if samples else "build_error",
        samples=samples,
        microseconds=samples[0] if samples else None,
    )
