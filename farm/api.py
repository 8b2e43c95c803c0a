"""Running a campaign from Python."""

import os
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from farm.campaign.plan import Plan, plan_campaign
from farm.cluster.ledger import TOO_DISTURBED
from farm.cluster.reports import Progress, Summary
from farm.cluster.session import cluster_address, ray_session, require_cluster
from farm.cluster.slots import take_inventory
from farm.cluster.wants import Wants, classes_for
from farm.database.connection import UnavailableError
from farm.database.recorder import Recorder
from farm.database.store import Store, open_store
from farm.errors import FarmError
from farm.tracking.publisher import Publisher
from farm.tracking.uris import checked_uri

_PATIENCE_FOR_NEW_HARDWARE, _PATIENCE_FOR_LOST_HARDWARE = 30.0, 1800.0

ProgressListener = Callable[[Callable[[], Progress]], None]


def tune(
    campaign: str | os.PathLike[str] | Mapping[str, Any],
    *,
    database: str | None = None,
    tracking_uri: str | None = None,
    address: str | None = None,
    wait: float | None = None,
    on_progress: ProgressListener | None = None,
) -> Summary:
    """Runs or resumes a campaign, as `farm tune` does. Tasks that end with no winner are in `Summary.failures`.

    `wait` is in minutes, for hardware that a joined cluster lacks. `on_progress` is called several times a second,
    with a function that describes the campaign so far.
    """
    started = time.monotonic()
    plan = plan_campaign(campaign)
    database = database or os.environ.get("FARM_DATABASE")
    tracking_uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
    checked_uri(tracking_uri)
    if address := cluster_address(address):
        require_cluster(address)
    elif hopeless := _nothing_runs_here(plan):
        return hopeless
    store = open_store(database, create=True, cache_megabytes=2)  # a large cache pays only in merges and pulls
    with Publisher(store, tracking_uri) as publisher:
        run = store.start_run(plan.name, {"host": socket.gethostname(), "cluster": address or "private"})
        try:
            summary = _run(plan, store, run, address, wait, on_progress or (lambda describe: None))
        except BaseException as error:
            with suppress(FarmError):
                store.end_run(run, "failed" if isinstance(error, Exception) else "killed", {}, patience=2)
            raise
        summary.seconds = time.monotonic() - started
        with suppress(UnavailableError):
            details = summary.as_json() | {"failures": summary.failures}
            store.end_run(run, "failed" if summary.failures else "finished", details, patience=5)
    summary.notes += filter(None, [publisher.problem])
    summary.link = publisher.link(run)
    if address and store.database.url.get_backend_name() == "sqlite":
        summary.notes.append(
            f"The results lie on {socket.gethostname()}, in {store.name}. To share them, set FARM_DATABASE and "
            "MLFLOW_TRACKING_URI to servers, and `farm merge` this database into that one."
        )
    return summary


def _run(
    plan: Plan, store: Store, run: str, address: str | None, wait: float | None, on_progress: ProgressListener
) -> Summary:
    with Recorder(store, run) as recorder, ray_session(address):
        from farm.cluster.driver import Driver, Patience  # imports Ray, which reads the session's variables

        if address is None:
            patience = Patience(0, 0)
        elif wait is None:
            patience = Patience(_PATIENCE_FOR_NEW_HARDWARE, _PATIENCE_FOR_LOST_HARDWARE)
        else:
            patience = Patience(wait * 60, wait * 60)
        driver = Driver(plan, store, recorder, patience)
        driver.run(on_progress)
    tasks = driver.progress().tasks
    failures = [f"{task.label} on {task.id.hardware}: {task.error}" for task in tasks if task.error]
    summary = Summary(tasks, 0, driver.problems + failures, driver.notes())
    if disturbed := [task.label for task in tasks if task.slowdown >= TOO_DISTURBED]:
        summary.notes.append(
            f"Something else was using the device during the final of {', '.join(disturbed[:5])}"
            f"{' and others' if disturbed[5:] else ''}. Run the campaign again to repeat those finals alone."
        )
    if recorder.backlog:
        summary.failures.append(
            f"{store.name} has not taken the last records. They are safe in {recorder.spool}, "
            "and the next `farm tune` here stores them."
        )
    return summary


def _nothing_runs_here(plan: Plan) -> Summary | None:
    inventory, wants = take_inventory(), Wants(plan)
    for item in plan.items:
        for hardware in classes_for(item, inventory):
            wants.serve(item, hardware)
    return Summary([], 0, wants.problems([inventory]), wants.notes()) if wants.is_hopeless else None
