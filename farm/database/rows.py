"""Turns records and workloads into the rows that the tables hold, validating them on the way."""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from farm.canonical import canonical, digest, digest_of_text
from farm.database import json_text
from farm.database.validation import validate_record, validate_workload
from farm.errors import InputError
from farm.records.types import TaskId

_LABEL_LENGTH = 250  # two labels of this length fit PostgreSQL's largest index entry


class TaskRow(NamedTuple):
    """Holds a row of the `tasks` table."""

    task: str  # its key
    workload: str
    tuner: str
    hardware: str
    toolchain: str  # as JSON

    @property
    def id(self) -> TaskId:
        return TaskId(self.workload, self.hardware, digest(json.loads(self.toolchain)))


class RecordRow(NamedTuple):
    """Holds a valid record as JSON, with the values that index it.

    Only trials and finals have a time, a task, a label and a node. Only trials have the last three fields.
    """

    id: str
    kind: str
    time: float
    body: str
    task: TaskRow | None = None
    label: tuple[str, str] = ("", "")  # the campaign's name and the workload's
    node: str | None = None
    status: str | None = None  # the outcome, or "unchecked" for an ok that was not checked
    microseconds: float | None = None
    candidate: str | None = None  # its whole key


class WorkloadRow(NamedTuple):
    """Holds a row of the `workloads` table."""

    key: str
    family: str
    body: str


def task_key(task: TaskId) -> str:
    """Returns the key by which the tables refer to the task."""
    return digest(task)[:24]


def short_key(key: str) -> str:
    """Returns the part of a candidate's key that the `records` table holds."""
    return key[:16]


def short_label(text: str) -> str:
    """Returns the part of a name that an indexed column holds."""
    return text[:_LABEL_LENGTH]


def record_row(record: Any, body: str | None = None) -> RecordRow:
    """Validates a record and returns its row. Raises InputError, naming the bad field.

    `body` is the text that `json_text.parse` returned with the record, if any. A trial's candidate may be `Encoded`.
    """
    validate_record(record)
    identity, kind = record["id"], record["kind"]
    if kind == "trial":
        candidate = json_text.encode_candidate(record["candidate"])
        body = body or json_text.encode_trial(record, candidate)
    else:
        body = body or json_text.encode(record)
    json_text.check_depth(body)
    if kind not in ("trial", "final"):
        return RecordRow(identity, kind, 0, body)

    task = _task_row(record["workload"], record["tuner"], record["hardware"], tuple(record["toolchain"].items()))
    label = short_label(record["campaign"]), short_label(record["name"])
    common = identity, kind, record["time"], body, task, label, record["node"]
    if kind == "final":
        return RecordRow(*common)

    status = record["outcome"]
    if status == "ok" and record["check"]["kind"] == "unchecked":
        status = "unchecked"
    microseconds = record["microseconds"] and float(record["microseconds"])  # SQLite's integers end at 2**63
    return RecordRow(*common, status, microseconds, candidate.key)


def stored_record_row(body: str, indexed_key: str | None) -> RecordRow:
    """Returns the row of a record from another farm database, given its `body` and `candidate` columns there.

    A candidate whose text still hashes to `indexed_key` was validated on its way into that database, so only the rest
    of its trial is parsed and validated. Any other record is validated in full.
    """
    candidate_text, rest = json_text.cut_candidate(body)
    if indexed_key and short_key(key := digest_of_text(candidate_text)) == indexed_key:
        with suppress(InputError):
            record, storable = json_text.parse(rest.encode())
            row = record_row(record, storable)
            if storable and row.kind == "trial" and not record["candidate"]:  # so the cut was in the right place
                return row._replace(body=body, candidate=key)
    return record_row(*json_text.parse(body.encode()))


def workload_row(workload: Any) -> WorkloadRow:
    """Validates a workload and returns its row. Raises InputError, naming the bad field."""
    validate_workload(workload)
    body = json_text.encode(workload)
    json_text.check_depth(body)
    return WorkloadRow(workload["key"], short_label(workload["family"]), body)


@lru_cache(maxsize=4096)
def _task_row(workload: str, tuner: str, hardware: str, versions: tuple[tuple[str, str], ...]) -> TaskRow:
    toolchain = dict(versions)
    key = task_key(TaskId(workload, hardware, digest(toolchain)))
    return TaskRow(key, workload, tuner, hardware, canonical(toolchain))
