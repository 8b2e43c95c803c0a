"""Writes and reads archives, the JSON Lines files in which records travel through MLflow.

An archive has a line with its format version, then a line for each workload that its records name, then the records.
"""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from farm.canonical import canonical
from farm.database.json_text import parse
from farm.database.known import PAGE_ROWS, KnownRecords
from farm.database.merge import MergeItem, MergeProblem, row_or_problem
from farm.database.queries import batched
from farm.database.rows import record_row, workload_row
from farm.errors import InputError
from farm.records.types import FORMAT_VERSION, Workload

_HEADER, _WORKLOAD = "farm_format", "farm_workload"
_ID = re.compile(r'"id":"([\w-]{1,64})"', re.ASCII)


def write_archive(path: Path, records: Iterable[str], workloads: Iterable[Workload]) -> None:
    """Writes an archive. Each of `records` is already a line of JSON."""
    head = [{_HEADER: FORMAT_VERSION}, *({_WORKLOAD: workload} for workload in workloads)]
    path.write_text("\n".join([*map(canonical, head), *records, ""]))


def read_archive(path: Path, name: str, known: KnownRecords | None = None) -> Iterator[MergeItem]:
    """Yields a row for each record and workload, and a `MergeProblem` for each bad line. Problems call the file `name`.

    The file may be several archives joined together. One in a newer format is skipped as a whole. Records that
    are `known` are left out.
    """
    readable = True
    with path.open("rb") as file:
        for number, line in _unknown_lines(file, known or KnownRecords()):
            if not line.strip():
                continue
            place = f"{name}:{number}"
            try:
                value, body = parse(line.strip())
            except InputError as error:
                yield MergeProblem(place, str(error))
                continue
            # A record may have fields of any name, but only a record has an id.
            metadata = value if isinstance(value, dict) and "id" not in value else {}
            if _HEADER in metadata:
                readable = metadata[_HEADER] in range(1, FORMAT_VERSION + 1)
                if not readable:
                    yield MergeProblem(
                        place, f"format version {metadata[_HEADER]} is newer than this farm reads: upgrade farm"
                    )
            elif readable and _WORKLOAD in metadata:
                yield row_or_problem(workload_row, metadata[_WORKLOAD], place)
            elif readable:
                yield row_or_problem(partial(record_row, body=body), value, place)


def _unknown_lines(lines: Iterable[bytes], known: KnownRecords) -> Iterator[tuple[int, bytes]]:
    """Yields each line that is not the text of a known record, with its number."""
    for page in batched(enumerate(lines, 1), PAGE_ROWS):
        texts = [line.strip().decode("latin-1") for _, line in page]  # stored texts are ASCII
        ids = [found[1] if (found := _ID.match(text, max(0, text.rfind('"id":"')))) else "" for text in texts]
        yield from (page[at] for at in known.unknown_records(ids, texts))
