"""`farm show`: each winner in a line, or with all that stands behind it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import select

from farm.canonical import Json, digest
from farm.database.queries import batched
from farm.database.schema import labels
from farm.database.store import Store
from farm.database.task_results import Selection, TaskResult
from farm.errors import suggestion
from farm.hardware.roofline import share_of_roofline
from farm.records.labels import options_of
from farm.records.types import Workload, names_of

_RUNNERS_UP = 5


def described(store: Store, standings: Sequence[TaskResult], explain: bool = False) -> Iterator[Json]:
    for batch in batched(standings, 500):
        workloads = store.workloads(standing.record["workload"] for standing in batch)
        for standing in batch:
            summary = _summary(standing, workloads.get(standing.record["workload"]))
            yield summary | _explanation(store, standing) if explain else summary


def why_nothing(store: Store, wanted: Selection) -> str:
    if wanted == Selection():
        return f"No winners in {store.name}."
    called = store.database.read(lambda connection: connection.execute(select(labels.c.campaign, labels.c.name)).all())
    asked = [(wanted.campaigns, {row.campaign for row in called}), (wanted.workloads, {row.name for row in called})]
    guesses = (suggestion(name, known) for names, known in asked for name in names if name not in known)
    return f"No winners in {store.name} match{next(filter(None, guesses), '.')}"


def _summary(standing: TaskResult, workload: Workload | None) -> Json:
    record = standing.record
    names = {alias["name"] for alias in names_of(workload)} if workload else set()
    return {
        "workload": record["name"],
        "tuner": record["tuner"],
        "hardware": record["hardware"],
        "shape": record["shape"],
        "candidate": standing.best["candidate"],
        "microseconds": standing.best["microseconds"],
        "baseline_microseconds": standing.winner.baseline_microseconds if standing.winner else None,
        "trials": standing.trials,
        "check": record["check"]["kind"],
        "provisional": standing.winner is None,
        "roofline": share_of_roofline(record, standing.best["microseconds"]),
        "options": options_of(workload),
        "aliases": sorted(names - {record["name"]}),
        "workload_key": record["workload"],
        "toolchain": record["toolchain"],
    }


def _explanation(store: Store, standing: TaskResult) -> Json:
    record, winner = standing.record, standing.winner
    history = store.history(standing.task)
    contenders: list[Any] = winner.ranking if winner else [record]
    return {
        "record": record["id"],
        "time": datetime.fromtimestamp(record["time"], UTC).isoformat(timespec="seconds"),
        "campaign": record["campaign"],
        "node": record["node"],
        "device": record["device"],
        "cache": record["cache"],
        "work": record.get("work"),
        "peak": record.get("peak"),
        "checked_inputs": len(record["check"]["inputs"]),
        "outcomes": dict(Counter(trial["outcome"] for trial in history.trials).most_common()),
        "finals": len(history.finals),
        "ranking": [
            {
                "key": digest(each["candidate"]),
                "candidate": each["candidate"],
                "stock": each.get("stock"),
                **_timing(each),
            }
            for each in contenders[: 1 + _RUNNERS_UP]
        ],
        "baseline": {"name": base["name"], **_timing(base)} if winner and (base := winner.final["baseline"]) else None,
    }


def _timing(timed: Any) -> Json:
    return {"microseconds": timed["microseconds"], "samples": timed["samples"]}
