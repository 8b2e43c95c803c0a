"""Records as JSON Lines, with the workloads that they name: the form in which they travel through MLflow."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from farm.canonical import canonical
from farm.database.json_text import parse
from farm.database.merge import MergeItem, Problem, checked
from farm.database.rows import record_row, workload_row
from farm.errors import InputError
from farm.records.types import FORMAT_VERSION, Workload

_HEADER, _WORKLOAD = "farm_format", "farm_workload"


def write_archive(path: Path, records: Iterable[str], workloads: Iterable[Workload]) -> None:
    """Each of `records` is a line of JSON."""
    head = [{_HEADER: FORMAT_VERSION}, *({_WORKLOAD: workload} for workload in workloads)]
    path.write_text("\n".join([*map(canonical, head), *records, ""]))


def read_archive(path: Path, name: str) -> Iterator[MergeItem]:
    """Archives may be concatenated. `name` is what problems call the file."""
    readable = True
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            place = f"{name}:{number}"
            try:
                value, body = parse(line.strip())
            except InputError as error:
                yield Problem(place, str(error))
                continue
            marks = value if isinstance(value, dict) and "id" not in value else {}
            if _HEADER in marks:
                readable = marks[_HEADER] in range(1, FORMAT_VERSION + 1)
                if not readable:
                    yield Problem(place, f"format version {marks[_HEADER]} is newer than this farm reads: upgrade farm")
            elif readable and _WORKLOAD in marks:
                yield checked(workload_row, marks[_WORKLOAD], place)
            elif readable:
                yield checked(partial(record_row, body=body), value, place)
