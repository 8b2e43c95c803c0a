"""Imports the logs of PyTorch's AutoHeuristic as workloads and unchecked trials.

A log is a line of JSON metadata, a CSV header, and a row for each timed choice.
"""

import csv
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

_METADATA_TYPES = {
    "shared_memory": int,
    "device_capa": list,
    "name": str,
    "numerical_features": list,
    "categorical_features": list,
}
_METADATA_MARKERS = (b'"device_capa"', b'"numerical_features"', b'"categorical_features"')
_RESULT_COLUMNS = ["choice", "feedback"]
_BOOLEANS = {"true": "True", "false": "False"}  # a spreadsheet saves them in capitals
_GPU_NAME = re.compile(r"(NVIDIA|Tesla|Quadro|GeForce)_")


def find_logs(path: Path) -> list[Path]:
    """Returns `path` if it is a log, or else the logs in that folder and in its direct subfolders.

    AutoHeuristic writes a folder for each GPU, so `path` may be one of those or their parent. Only the first line of
    each file is read, so this is quick where there is no log.
    """
    files = [path] if path.is_file() else sorted([*path.glob("*.[tT][xX][tT]"), *path.glob("*/*.[tT][xX][tT]")])
    return [file for file in files if file.is_file() and _is_log(file)]


def read_logs(path: Path) -> Imported | None:
    """Reads the logs at `path`, or returns None if there are none. Bad rows are skipped and listed as problems.

    Raises InputError, naming the field, if a log's metadata is malformed or contradicts the rest of the log.
    """
    imported = Imported([], [], [])
    for file in (files := find_logs(path)):
        _read_log(file, imported)
    return imported if files else None


def require_consistent(paths: Iterable[Path], store: Store) -> None:
    """Raises InputError if logs of one name and class differ in metadata, from each other or from the database.

    AutoHeuristic demands the same when it appends to a log.
    """
    files = [file for path in paths for file in find_logs(path)]
    tasks = store.tasks(Selection(tuners=[AUTOHEURISTIC])) if files else []
    workloads = store.workloads(task.workload for task in tasks)
    stored = ((workloads[task.workload], task.hardware) for task in tasks if task.workload in workloads)
    known = {(each["name"], hardware): (each["definition"]["metadata"], store.name) for each, hardware in stored}
    for file in files:
        with file.open(encoding="utf-8-sig", errors="replace") as lines:
            metadata = _parse_metadata(lines.readline(), f"{file}:1")
        earlier, origin = known.setdefault(
            (metadata["name"], _hardware_class(file, metadata).name), (metadata, str(file))
        )
        _require_equal(metadata, earlier, str(file), origin)


def _is_log(file: Path) -> bool:
    """Tells from the first line whether a file is a log, and not farm's own records, which may quote a log's fields."""
    with file.open("rb") as content:
        first = content.readline(1 << 16)
    return b'"kind"' not in first and b'"definition"' not in first and any(mark in first for mark in _METADATA_MARKERS)


def _read_log(file: Path, imported: Imported) -> None:
    """Adds one log's workloads, trials and problems to `imported`."""
    lines = file.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    metadata = _parse_metadata(lines[0], f"{file}:1")
    hardware, header = (
        _hardware_class(file, metadata),
        _parse_header(lines[1] if len(lines) > 1 else "", metadata, f"{file}:2"),
    )
    workloads: dict[str, Workload] = {}
    repeats: Counter[str] = Counter()
    for number, line in enumerate(lines[2:], 3):
        line, cells = line.lstrip("\ufeff "), _cells(line)
        if line.startswith("{"):  # concatenated logs repeat the metadata and the header
            _require_equal(_parse_metadata(line, f"{file}:{number}"), metadata, f"{file}:{number}", "its first line")
        elif set(_RESULT_COLUMNS) <= {cell.lower() for cell in cells}:
            header = _parse_header(line, metadata, f"{file}:{number}")
        elif cells:
            try:
                workload, choice, milliseconds = _parse_row(cells, header, metadata)
            except ValueError as error:
                imported.problems.append(f"{file}:{number}: {error}")
                continue
            workloads[workload["key"]] = workload
            # The id depends on the row's content, so importing a log twice adds nothing. Equal rows are numbered.
            content = digest([workload["key"], hardware.name, choice, str(milliseconds)])
            repeats[content] += 1
            identity = digest([content, repeats[content]])[:32]
            imported.trials.append(_trial(identity, workload, hardware, choice, milliseconds))
    imported.workloads.extend(workloads.values())


def _parse_metadata(line: str, location: str) -> Json:
    try:
        metadata = json.loads(line)
    except (ValueError, RecursionError):
        metadata = None
    if not isinstance(metadata, dict):
        raise InputError(f"{location}: the AutoHeuristic metadata is torn, or not JSON")
    for name, kind in _METADATA_TYPES.items():
        value, item = metadata.get(name), int if name == "device_capa" else str
        if type(value) is not kind or (isinstance(value, list) and any(type(each) is not item for each in value)):
            raise InputError(f"{location}: the metadata's {name} is {'malformed' if name in metadata else 'missing'}")
    match metadata["device_capa"]:
        case [major, minor] if major >= 0 and 0 <= minor <= 9:
            return {name: metadata[name] for name in _METADATA_TYPES}
    raise InputError(f"{location}: the metadata's device_capa should be [major, minor], not {metadata['device_capa']}")


def _require_equal(metadata: Json, earlier: Json, location: str, origin: str) -> None:
    differences = [
        f"{name} is {metadata[name]}, but {earlier[name]} in {origin}"
        for name in _METADATA_TYPES
        if metadata[name] != earlier[name]
    ]
    if differences:
        raise InputError(f"{location}: inconsistent metadata for {metadata['name']}: {'; '.join(differences)}")


def _cells(line: str) -> list[str]:
    """Returns the cells of a line of CSV, without their quotes, the spaces around them, or empty ones at its end."""
    cells = [cell.strip() for cell in next(csv.reader([line[: csv.field_size_limit()]], skipinitialspace=True))]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _parse_header(line: str, metadata: Json, location: str) -> list[str]:
    """Returns the names of the columns, which must be the declared features, choice and feedback, each once."""
    declared = [*metadata["numerical_features"], *metadata["categorical_features"], *_RESULT_COLUMNS]
    spellings = {name.lower(): name for name in declared} | {name: name for name in declared}
    columns = [spellings.get(cell) or spellings.get(cell.lower(), cell) for cell in _cells(line)]
    if not set(_RESULT_COLUMNS) <= set(columns):
        raise InputError(f"{location}: the header should be names between commas, with choice,feedback: {line[:80]!r}")
    found, wanted = Counter(columns), Counter(declared)
    if mismatched := sorted((found - wanted) + (wanted - found)) or [name for name in found if found[name] > 1]:
        raise InputError(
            f"{location}: inconsistent metadata for {metadata['name']}: "
            f"the header disagrees with numerical_features and categorical_features about {', '.join(mismatched)}"
        )
    return columns


def _hardware_class(file: Path, metadata: Json) -> HardwareClass:
    """Infers the class that a log was recorded on from the name of its folder.

    A log names no GPU, but AutoHeuristic names its folder after the GPU, and an export names it after the class. In any
    other folder, the class is named after the size of the shared memory.
    """
    folder, capability = file.absolute().parent.name, tuple(metadata["device_capa"])
    if named := known_class(folder):
        if named.capability != capability:
            raise InputError(f"{file}: inconsistent metadata: device_capa is {list(capability)}, in a folder {named}")
        return named
    return cuda_class(folder if _GPU_NAME.match(folder) else f"shared{metadata['shared_memory']}", capability)


def _parse_row(cells: list[str], header: list[str], metadata: Json) -> tuple[Workload, str, float]:
    """Returns a row's workload, its choice and its time in milliseconds. Raises ValueError if it is malformed."""
    if len(cells) != len(header):
        raise ValueError(f"has {len(cells)} columns, not {len(header)}")
    if garbled := [cell for cell in cells if not cell.isprintable() or "\N{REPLACEMENT CHARACTER}" in cell]:
        raise ValueError(f"{garbled[0][:40]!r} has a control character, or is not UTF-8")
    shape: Json = dict(zip(header, cells, strict=True))
    choice, feedback = (shape.pop(name) for name in _RESULT_COLUMNS)
    if not choice:
        raise ValueError("has no choice")
    shape |= {name: _BOOLEANS.get(shape[name].lower(), shape[name]) for name in metadata["categorical_features"]}
    shape |= {name: _parse_number(name, shape[name]) for name in metadata["numerical_features"]}
    milliseconds = math.inf if feedback.lower() in ("inf", "infinity") else _parse_number("feedback", feedback)
    if milliseconds <= 0:
        raise ValueError(f"feedback should be a time, not {feedback}")
    workload = Workload(
        key=digest([AUTOHEURISTIC, metadata, shape]),
        tuner=AUTOHEURISTIC,
        name=metadata["name"],
        shape=shape,
        family=digest([AUTOHEURISTIC, metadata]),
        definition={"metadata": metadata, "columns": list(shape)},
    )
    return workload, choice, milliseconds


def _parse_number(name: str, text: str) -> Any:
    try:
        if math.isfinite(number := float(text)):
            return int(number) if number.is_integer() else number
    except ValueError:
        pass
    raise ValueError(f"{name} should be a number, not {text[:40]!r}")


def _trial(identity: str, workload: Workload, hardware: HardwareClass, choice: str, milliseconds: float) -> Trial:
    """Returns a row as a trial. Inductor logs an infinite time for a choice that it could not compile or load."""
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
