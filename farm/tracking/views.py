"""Defines the experiment's saved views, since MLflow's default view has no column for any result."""

import json
import time
from collections.abc import Sequence

from farm.canonical import Json

CAMPAIGNS_VIEW = "farm-campaigns"


def view_tag(key: str) -> str:
    """Returns the name of the experiment tag in which MLflow keeps the view with this key."""
    return f"mlflow.sharedViewState.{key}"


def view_tags() -> dict[str, str]:
    """Returns the experiment tags that define the Campaigns view and the Tasks view."""
    campaigns = _view_state(["speedup", "tuning_speedup", "microseconds", "trials", "measured"], [])
    tasks = _view_state(
        ["speedup", "tuning_speedup", "microseconds", "baseline_microseconds", "roofline", "trials"],
        ["campaign", "toolchain"],
    )
    tasks |= {"searchFilter": "tags.`farm.kind` = 'task'"}
    tasks |= {"orderByKey": "metrics.`microseconds`", "orderByAsc": False}
    return {
        view_tag(CAMPAIGNS_VIEW): _saved_view("Campaigns", campaigns),
        view_tag("farm-tasks"): _saved_view("Tasks", tasks),
    }


def _view_state(metrics: Sequence[str], params: Sequence[str]) -> Json:
    """Returns the state of a table of runs that has these metrics and params as its columns."""
    columns = [f"metrics.`{name}`" for name in metrics] + [f"params.`{name}`" for name in params]
    widths = {"attributes.`Run Name`": 480} | {column: 200 if "baseline" in column else 135 for column in columns}
    order = ["attributes.`Run Name`", "attributes.start_time", *columns]  # widths apply only to these columns
    return {"selectedColumns": columns, "columnOrder": order, "columnWidths": widths}


def _saved_view(name: str, state: Json) -> str:
    return json.dumps({"name": name, "createdAt": int(1000 * time.time()), "state": json.dumps(state)})
