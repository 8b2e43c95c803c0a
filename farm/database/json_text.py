"""Handles a record's JSON as text, so that a large candidate is not parsed or encoded more often than it must be.

A TVM trace is a deeply nested value that makes up most of its trial. Parsing, walking and encoding it again would be
most of the work of a merge, and of the driver. So text that already exists is reused: a parsed line is stored as it
came, a candidate's text is spliced into its trial or cut out of it, and nesting is measured by counting brackets.
"""

import json
from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json

from farm.canonical import Encoded, Json, canonical, digest_of_text
from farm.errors import InputError

_MAX_DEPTH = 100  # readers recurse
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
_ALL_BUT_BRACKETS_AND_QUOTES = bytes(set(range(256)) - set(b'[]{}"'))


def parse(text: bytes) -> tuple[Any, str | None]:
    """Returns the value, and also the text if it can be stored as it is. Raises InputError if it is not JSON.

    Text can be stored as it is if it is ASCII, and is exactly what its value gives when written compactly.
    """
    with suppress(ValueError):
        value = from_json(text, allow_inf_nan=False)
        if text.isascii() and to_json(value) == text:
            return value, text.decode()
    try:
        return json.loads(text), None
    except (ValueError, RecursionError):
        raise InputError("torn, or not JSON") from None


def encode(value: Any) -> str:
    """Returns canonical JSON. Raises InputError if the value has none."""
    try:
        return canonical(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"not plain JSON: {error}") from None


def encode_candidate(candidate: Json | Encoded) -> Encoded:
    """Computes the text and the key, unless the candidate has them already. Raises InputError as `encode` does."""
    if isinstance(candidate, Encoded):
        return candidate
    text = encode(candidate)
    return Encoded(text, digest_of_text(text))


def encode_trial(trial: Json, candidate: Encoded) -> str:
    """Returns the trial's canonical JSON, splicing in the candidate's text where its key sorts."""
    before = encode({key: value for key, value in trial.items() if str(key) < "candidate"})
    after = encode({key: value for key, value in trial.items() if str(key) > "candidate"})
    fields = [before[1:-1], f'"candidate":{candidate.text}', after[1:-1]]  # without their braces
    return "{" + ",".join(filter(None, fields)) + "}"


def cut_candidate(body: str) -> tuple[str, str]:
    """Splits a stored trial into its candidate's text, and its own text with `{}` as the candidate.

    It takes what lies between the keys "candidate" and "check", which are neighbours in a trial's canonical JSON.
    That is a guess, since other fields may contain those keys, so the caller must verify both parts.
    """
    head, candidate_key, rest = body.partition('"candidate":')
    candidate, check_key, tail = rest.rpartition(',"check":')
    return candidate, head + candidate_key + "{}" + check_key + tail


def check_depth(body: str) -> None:
    """Raises InputError if the JSON is nested so deeply that a reader could overflow its stack."""
    if body.count("[") + body.count("{") <= _MAX_DEPTH:
        return
    brackets = _brackets_outside_strings(body)
    for _ in range(_MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"")  # removes the innermost level
        if not brackets:
            return
    raise InputError(f"nested more than {_MAX_DEPTH} deep")


def _brackets_outside_strings(body: str) -> bytes:
    """Returns the brackets that give the JSON its structure, with braces written as square brackets."""
    unescaped = body.encode().replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_BRACES_TO_BRACKETS, _ALL_BUT_BRACKETS_AND_QUOTES)
    marks = marks.replace(b'""', b"")  # most strings hold no bracket, and dropping them leaves less to split
    return b"".join(marks.split(b'"')[::2])
