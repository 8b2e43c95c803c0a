"""Checks records and workloads on their way in, so that nothing stored can break a reader, and turns them to rows."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, NotRequired

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json
from typing_extensions import TypedDict

from farm.canonical import Encoded, Json, canonical, digest, digest_of_text, encoded
from farm.errors import InputError
from farm.records.types import TaskId

_Word = Annotated[str, Field(pattern=r"^[^\x00-\x20\x7f]+$", max_length=200)]
_Label = Annotated[str, Field(pattern=r"^[^\x00]*$")]
_Time = Annotated[float, Field(ge=0, lt=1e11)]
_Amount = Annotated[float, Field(ge=0, lt=1e30)]
_Positive = Annotated[float, Field(gt=1e-30, lt=1e30)]
_DEEPEST = 100  # readers recurse
_LABEL_LENGTH = 250  # two of them fit PostgreSQL's largest index entry
_SQUARE, _ALL_BUT_MARKS = bytes.maketrans(b"{}", b"[]"), bytes(set(range(256)) - set(b'[]{}"'))


class _Stamp(TypedDict):
    id: _Word
    kind: _Word
    time: NotRequired[Any]


class _Check(TypedDict):
    kind: _Word
    digest: str
    inputs: list[str]


class _Measured(TypedDict):
    id: _Word
    time: _Time
    workload: _Word
    tuner: _Word
    name: _Label
    shape: dict[str, Any]
    hardware: _Word
    toolchain: dict[str, str]
    check: _Check
    cache: str
    node: Annotated[_Label, Field(max_length=500)]
    device: str
    campaign: _Label


class _Trial(_Measured):
    candidate: dict[str, Any]
    outcome: _Word
    samples: list[float]
    microseconds: _Positive | None
    error: NotRequired[str | None]


class _Timing(TypedDict):
    samples: list[float]
    microseconds: _Positive


class _Finalist(_Timing):
    candidate: dict[str, Any]
    stock: bool


class _Baseline(_Timing):
    name: str


class _Work(TypedDict):
    flops: _Amount
    bytes: _Amount
    dtype: str


class _Peak(TypedDict):
    flops: _Positive
    bandwidth: _Positive


class _Final(_Measured):
    work: NotRequired[_Work]
    peak: NotRequired[_Peak]
    finalists: list[_Finalist]
    baseline: _Baseline | None
    rivals: list[str]


class _Revocation(TypedDict):
    id: _Word
    time: _Time
    reason: str
    records: NotRequired[list[_Word]]
    workload: NotRequired[_Word]
    candidate: NotRequired[_Word]
    hardware: NotRequired[_Word]
    node: NotRequired[_Label]
    since: NotRequired[float]
    until: NotRequired[float]


class _Alias(TypedDict):
    name: str
    shape: dict[str, Any]


class _Workload(TypedDict):
    key: _Word
    tuner: _Word
    name: str
    shape: dict[str, Any]
    family: _Label
    definition: dict[str, Any]
    aliases: NotRequired[list[_Alias]]


def _timed_if_ok(trial: _Trial) -> _Trial:
    if trial["outcome"] == "ok" and trial["microseconds"] is None:
        raise ValueError("an ok trial needs microseconds")
    return trial


def _checked(final: _Final) -> _Final:
    if final["check"]["kind"] == "unchecked":
        raise ValueError("a final cannot be unchecked")
    return final


def _adapter(shape: Any, check: Any = lambda value: value) -> TypeAdapter[Any]:
    return TypeAdapter(Annotated[shape, AfterValidator(check)])


_KINDS = {
    "trial": _adapter(_Trial, _timed_if_ok),
    "final": _adapter(_Final, _checked),
    "revocation": _adapter(_Revocation),
}
_ANY_KIND, _WORKLOAD = _adapter(_Stamp), _adapter(_Workload)


class TaskRow(NamedTuple):
    task: str
    workload: str
    tuner: str
    hardware: str
    toolchain: str

    @property
    def id(self) -> TaskId:
        return TaskId(self.workload, self.hardware, digest(json.loads(self.toolchain)))


class RecordRow(NamedTuple):
    id: str
    kind: str
    time: float
    body: str
    task: TaskRow | None = None
    label: tuple[str, str] = ("", "")  # campaign and name
    node: str | None = None
    status: str | None = None
    microseconds: float | None = None
    candidate: str | None = None  # its key


class WorkloadRow(NamedTuple):
    key: str
    family: str
    body: str


def task_key(task: TaskId) -> str:
    return digest(task)[:24]


def candidate_key(key: str) -> str:
    """The part of a candidate's digest that is indexed."""
    return key[:16]


def label(text: str) -> str:
    return text[:_LABEL_LENGTH]


def parse(text: bytes) -> tuple[Any, str | None]:
    """Its value, and the text itself if that is fit to store, which saves a third of a merge. Raises InputError."""
    with suppress(ValueError):
        value = from_json(text, allow_inf_nan=False)
        if text.isascii() and to_json(value) == text:
            return value, text.decode()
    try:
        return json.loads(text), None
    except (ValueError, RecursionError):
        raise InputError("torn, or not JSON") from None


def record_row(record: Any, body: str | None = None) -> RecordRow:
    """`body` is what `parse` gave with it. Raises InputError, naming the field."""
    _validate(_ANY_KIND, record, "record")
    identity, kind = record["id"], record["kind"]
    if kind == "trial" and isinstance(given := record.get("candidate"), Encoded) and given.text.startswith("{"):
        _validate(_KINDS[kind], record | {"candidate": {}}, kind)
    elif kind in _KINDS:
        _validate(_KINDS[kind], record, kind)
    if kind == "trial":
        candidate = _plain(record["candidate"], encoded)
        body = body or _plain_with(record, "candidate", candidate.text)
    body = _body(record, body)
    if kind not in ("trial", "final"):
        return RecordRow(identity, kind, 0, body)
    task = _task_row(record["workload"], record["tuner"], record["hardware"], tuple(record["toolchain"].items()))
    common = (identity, kind, record["time"], body, task, (label(record["campaign"]), label(record["name"])))
    if kind == "final":
        return RecordRow(*common, record["node"])
    status = record["outcome"]
    if status == "ok" and record["check"]["kind"] == "unchecked":
        status = "unchecked"
    microseconds = record["microseconds"] and float(record["microseconds"])  # SQLite's integers end at 2**63
    return RecordRow(*common, record["node"], status, microseconds, candidate.key)


def stored_record_row(body: str, candidate: str | None) -> RecordRow:
    """A record from another farm database, where `candidate` was the key that indexed it.

    Checking a trace takes four fifths of the time. Text that still has its key was checked on its way in there.
    """
    head, opening, rest = body.partition('"candidate":')
    text, closing, tail = rest.rpartition(',"check":')
    if candidate and candidate_key(key := digest_of_text(text)) == candidate:
        with suppress(InputError):
            record, fit = parse(f"{head}{opening}{{}}{closing}{tail}".encode())
            row = record_row(record, fit)
            if fit and row.kind == "trial" and not record["candidate"]:
                return row._replace(body=body, candidate=key)
    return record_row(*parse(body.encode()))


def workload_row(workload: Any) -> WorkloadRow:
    _validate(_WORKLOAD, workload, "workload")
    return WorkloadRow(workload["key"], label(workload["family"]), _body(workload))


@lru_cache(maxsize=4096)
def _task_row(workload: str, tuner: str, hardware: str, versions: tuple[tuple[str, str], ...]) -> TaskRow:
    toolchain = dict(versions)
    key = task_key(TaskId(workload, hardware, digest(toolchain)))
    return TaskRow(key, workload, tuner, hardware, canonical(toolchain))


def _validate(adapter: TypeAdapter[Any], value: Any, what: str) -> None:
    try:
        adapter.validator.validate_python(value, strict=True)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        place = "".join(f"{part}: " for part in [".".join(map(str, first["loc"]))] if part)
        raise InputError(f"malformed {what}: {place}{first['msg'].removeprefix('Value error, ')}") from None


def _plain(value: Any, encode: Callable[[Any], Any] = canonical) -> Any:
    try:
        return encode(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"not plain JSON: {error}") from None


def _plain_with(value: Json, name: str, text: str) -> str:
    """`_plain(value)`, given the `text` of one field, which for a trace is most of the work."""
    before = _plain({key: item for key, item in value.items() if str(key) < name})[1:-1]
    after = _plain({key: item for key, item in value.items() if str(key) > name})[1:-1]
    return "{" + ",".join(filter(None, [before, f'"{name}":{text}', after])) + "}"


def _body(value: Json, body: str | None = None) -> str:
    body = body or _plain(value)
    if body.count("[") + body.count("{") > _DEEPEST and _is_too_deep(body):
        raise InputError(f"nested more than {_DEEPEST} deep")
    return body


def _is_too_deep(body: str) -> bool:
    """Judged by its brackets, since walking a trace in Python would take longer than all else that is done to it."""
    unescaped = body.encode().replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_SQUARE, _ALL_BUT_MARKS).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])  # those outside strings
    for _ in range(_DEEPEST):
        brackets = brackets.replace(b"[]", b"")  # the innermost level
        if not brackets:
            break
    return bool(brackets)
