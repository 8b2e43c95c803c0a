"""`farm show`: each winner in a line, or with all that stands behind it."""

from collections import Counter
from datetime import UTC, datetime
from typing import Any

from farm.canonical import Json, digest
from farm.database.standings import Standing
from farm.database.store import Store
from farm.hardware.roofline import share_of_roofline

_RUNNERS_UP = 5


def summary(standing: Standing) -> Json:
    record = standing.record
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
    }


def explanation(store: Store, standing: Standing) -> Json:
    record, winner = standing.record, standing.winner
    history = store.history(standing.task)
    contenders: list[Any] = winner.ranking if winner else [record]
    return summary(standing) | {
        "workload_key": record["workload"],
        "toolchain": record["toolchain"],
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
