"""Records as JSON Lines, with the workloads that they name: the form in which they travel through MLflow."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from farm.canonical import canonical
from farm.database.merge import Item, Problem, checked
from farm.database.records import FORMAT_VERSION, Workload
from farm.database.rows import record_row, workload_row

_HEADER, _WORKLOAD = "farm_format", "farm_workload"


def write_archive(path: Path, records: Iterable[Mapping[str, Any]], workloads: Iterable[Workload]) -> None:
    lines = [{_HEADER: FORMAT_VERSION}, *({_WORKLOAD: workload} for workload in workloads), *records]
    path.write_text("".join(f"{canonical(line)}\n" for line in lines))


def read_archive(path: Path, name: str) -> Iterator[Item]:
    """Archives may be concatenated. `name` is what problems call the file."""
    readable = True
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            place = f"{name}:{number}"
            try:
                value = json.loads(line)
            except (ValueError, RecursionError):
                yield Problem(place, "torn, or not JSON")
                continue
            marks = value if isinstance(value, dict) and "id" not in value else {}
            if _HEADER in marks:
                readable = marks[_HEADER] in range(1, FORMAT_VERSION + 1)
                if not readable:
                    yield Problem(place, f"format version {marks[_HEADER]} is newer than this farm reads: upgrade farm")
            elif readable and _WORKLOAD in marks:
                yield checked(workload_row, marks[_WORKLOAD], place)
            elif readable:
                yield checked(record_row, value, place)
