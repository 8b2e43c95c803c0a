"""Candidates pass through the driver encoded, since unpacking and hashing a trace would be most of its work."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from farm.canonical import Encoded, encoded


def _propose(method: Callable[..., Any], *arguments: Any) -> list[Encoded] | None:
    proposals = method(*arguments)
    return None if proposals is None else list(map(encoded, proposals))


def _measure(method: Callable[..., Any], task: Any, slot: Any, batch: list[Any], *rest: Any) -> Any:
    """The node sees plain candidates, and those that it hands back return as they came."""
    candidates = [json.loads(each.text) if isinstance(each, Encoded) else each for each in batch]
    results = method(task, slot, candidates, *rest)
    as_sent = dict(zip(map(id, candidates), batch, strict=True))

    def restored(candidate: Any) -> Any:
        return as_sent.get(id(candidate), candidate)

    records = [record | {"candidate": restored(record["candidate"])} for record in results.records]
    return replace(results, records=records, unbuilt=list(map(restored, results.unbuilt)))


def call(node: Any, name: str, *arguments: Any) -> Any:
    method = getattr(node, name)
    if name == "propose":
        return _propose(method, *arguments)
    if name == "measure":
        return _measure(method, *arguments)
    return method(*arguments)
