"""Saved views of the experiment. MLflow's own first view has no column for any result."""

import json
import time
from collections.abc import Sequence

from farm.canonical import Json

CAMPAIGNS_VIEW = "farm-campaigns"


def view_tag(key: str) -> str:
    return f"mlflow.sharedViewState.{key}"


def view_tags() -> dict[str, str]:
    """By experiment tag."""
    campaigns = _state(["speedup", "microseconds", "trials", "measured"], [])
    tasks = _state(
        ["speedup", "microseconds", "baseline_microseconds", "roofline", "trials"], ["campaign", "toolchain"]
    )
    tasks |= {"searchFilter": "tags.`farm.kind` = 'task'", "orderByKey": "metrics.`speedup`", "orderByAsc": False}
    return {view_tag(CAMPAIGNS_VIEW): _saved("Campaigns", campaigns), view_tag("farm-tasks"): _saved("Tasks", tasks)}


def _state(metrics: Sequence[str], params: Sequence[str]) -> Json:
    columns = [f"metrics.`{name}`" for name in metrics] + [f"params.`{name}`" for name in params]
    widths = {"attributes.`Run Name`": 480} | {column: 200 if "baseline" in column else 135 for column in columns}
    order = ["attributes.`Run Name`", "attributes.start_time", *columns]  # a width holds only for those listed
    return {"selectedColumns": columns, "columnOrder": order, "columnWidths": widths}


def _saved(name: str, state: Json) -> str:
    return json.dumps({"name": name, "createdAt": int(1000 * time.time()), "state": json.dumps(state)})
