"""Running a campaign from Python."""

import os
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, Any

from farm.campaign.placement import UnmetHardware, classes_for
from farm.campaign.plan import Plan, plan_campaign
from farm.cluster.session import cluster_address, ray_session, require_cluster
from farm.driver.progress import Progress, Summary
from farm.errors import FarmError
from farm.hardware.slots import take_inventory

if TYPE_CHECKING:
    from farm.cluster.pool import Fleet
    from farm.database.recorder import Recorder
    from farm.database.store import Store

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
    if address := cluster_address(address):
        require_cluster(address)
    elif hopeless := _nothing_runs_here(plan):
        return hopeless
    with ExitStack() as cluster:
        # A running cluster's workers start while the database is imported and opened.
        fleet = _recruit(plan, address, cluster) if address else None

        from farm.database.connection import UnavailableError
        from farm.database.recorder import Recorder
        from farm.database.store import open_store
        from farm.tracking.publisher import Publisher
        from farm.tracking.uris import checked_uri

        tracking_uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        checked_uri(tracking_uri)
        # A large cache pays only in merges and pulls.
        store = open_store(database or os.environ.get("FARM_DATABASE"), create=True, cache_megabytes=2)
        with Publisher(store, tracking_uri) as publisher:
            run = store.start_run(plan.name, {"host": socket.gethostname(), "cluster": address or "private"})
            try:
                with Recorder(store, run) as recorder, cluster:
                    fleet = fleet or _recruit(plan, None, cluster)  # only now, since a private cluster changes HOME
                    summary = _run(plan, fleet, store, recorder, wait if address else 0, on_progress)
            except BaseException as error:
                with suppress(FarmError):
                    store.end_run(run, "failed" if isinstance(error, Exception) else "killed", {}, patience=2)
                raise
            if recorder.backlog:
                summary.failures.append(
                    f"{store.name} has not taken the last records. They are safe in {recorder.spool}, "
                    "and the next `farm tune` here stores them."
                )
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


def _recruit(plan: Plan, address: str | None, cluster: ExitStack) -> "Fleet":
    cluster.enter_context(ray_session(address))
    from farm.cluster.pool import Fleet  # imports Ray, which reads the session's variables

    return cluster.enter_context(closing(Fleet(plan)))


def _run(
    plan: Plan,
    fleet: "Fleet",
    store: "Store",
    recorder: "Recorder",
    wait: float | None,
    on_progress: ProgressListener | None,
) -> Summary:
    from farm.driver.driver import Driver, Patience
    from farm.driver.trials import TOO_DISTURBED

    if wait is None:
        patience = Patience(_PATIENCE_FOR_NEW_HARDWARE, _PATIENCE_FOR_LOST_HARDWARE)
    else:
        patience = Patience(wait * 60, wait * 60)
    driver = Driver(plan, fleet, store, recorder, patience)
    driver.run(on_progress or (lambda describe: None))
    tasks = driver.progress().tasks
    failures = [f"{task.label} on {task.id.hardware}: {task.error}" for task in tasks if task.error]
    summary = Summary(tasks, 0, driver.problems + failures, driver.notes())
    if disturbed := [task.label for task in tasks if task.slowdown >= TOO_DISTURBED]:
        summary.notes.append(
            f"Something else was using the device during the final of {', '.join(disturbed[:5])}"
            f"{' and others' if disturbed[5:] else ''}. Run the campaign again to repeat those finals alone."
        )
    return summary


def _nothing_runs_here(plan: Plan) -> Summary | None:
    inventory, wants = take_inventory(), UnmetHardware(plan)
    for item in plan.items:
        for hardware in classes_for(item, inventory):
            wants.serve(item, hardware)
    return Summary([], 0, wants.problems([inventory]), wants.notes()) if wants.is_hopeless else None
