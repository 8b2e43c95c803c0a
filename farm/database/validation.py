"""Checks records and workloads against the types in `farm.records.types`, so that nothing stored breaks a reader."""

from collections.abc import Callable
from functools import cache, reduce
from operator import or_
from types import UnionType
from typing import Annotated, Any, NotRequired, Union, get_args, get_origin, get_type_hints, is_typeddict

import typing_extensions
from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from farm.canonical import Encoded
from farm.errors import InputError
from farm.records.types import Accepts, AnyRecord, Final, Heuristic, Revocation, Trial, Workload


def _pydantic_type(hint: Any) -> Any:
    """Rebuilds a record type for pydantic, with its `Limits` and `Accepts` markers applied.

    Each TypedDict becomes one of `typing_extensions`, since pydantic refuses the standard library's on Python 3.11.
    """
    if is_typeddict(hint):
        fields = {name: _pydantic_type(field) for name, field in get_type_hints(hint, include_extras=True).items()}
        return typing_extensions.TypedDict(hint.__name__, fields)  # type: ignore[operator]
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        base, marker = arguments
        if isinstance(marker, Accepts):
            return _pydantic_type(marker.hint)
        return Annotated[base, Field(**marker.keywords)]
    if origin in (Union, UnionType):
        return reduce(or_, map(_pydantic_type, arguments))
    if origin in (list, NotRequired):
        return origin[_pydantic_type(arguments[0])]
    return hint


@cache
def _adapter(record_type: Any) -> TypeAdapter[Any]:
    """Returns a validator for the type. It is built at its first use, since most commands store nothing."""
    hint, rule = _pydantic_type(record_type), _RULES.get(record_type)
    return TypeAdapter(Annotated[hint, AfterValidator(rule)] if rule else hint)


def _require_time_if_ok(trial: Trial) -> Trial:
    if trial["outcome"] == "ok" and trial["microseconds"] is None:
        raise ValueError("an ok trial needs microseconds")
    return trial


def _require_check_and_finalist(final: Final) -> Final:
    if not final["finalists"]:
        raise ValueError("a final needs a finalist")
    if final["check"]["kind"] == "unchecked":
        raise ValueError("a final cannot be unchecked")
    return final


# Each runs once every field has passed on its own.
_RULES: dict[Any, Callable[[Any], Any]] = {Trial: _require_time_if_ok, Final: _require_check_and_finalist}
_KNOWN_KINDS = {"trial": Trial, "final": Final, "revocation": Revocation}


def validate_record(record: Any) -> None:
    """Raises InputError, naming the first bad field. A record of an unknown kind needs only an id."""
    _validate(AnyRecord, record, "record")
    kind, candidate = record["kind"], record.get("candidate")
    if kind == "trial" and isinstance(candidate, Encoded) and candidate.text.startswith("{"):
        record = record | {"candidate": {}}  # any JSON object is a valid candidate, so it need not be decoded
    if kind in _KNOWN_KINDS:
        _validate(_KNOWN_KINDS[kind], record, kind)
    elif kind == "heuristic" and record.get("format") == 1:
        _validate(Heuristic, record, kind)


def validate_workload(workload: Any) -> None:
    """Raises InputError, naming the first bad field."""
    _validate(Workload, workload, "workload")


def _validate(record_type: Any, value: Any, what: str) -> None:
    try:
        _adapter(record_type).validator.validate_python(value, strict=True)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        field = ".".join(map(str, first["loc"]))
        cause = first["msg"].removeprefix("Value error, ")
        raise InputError(f"malformed {what}: {field}: {cause}" if field else f"malformed {what}: {cause}") from None
