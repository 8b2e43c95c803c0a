"""Runs a campaign: connects the cluster, the database, MLflow and the driver."""

import os
import socket
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, Any

from farm.campaign.placement import UnmetHardware, classes_for
from farm.campaign.plan import Plan, plan_campaign
from farm.cluster.session import cluster_address, ray_session, require_cluster
from farm.driver.progress import ProgressListener, Summary
from farm.errors import FarmError
from farm.hardware.slots import take_inventory

if TYPE_CHECKING:
    from farm.cluster.protocol import WorkerPool
    from farm.database.recorder import Recorder
    from farm.database.store import Store

_MISSING_HARDWARE_SECONDS, _LOST_HARDWARE_SECONDS = 30.0, 1800.0  # to wait on a joined cluster, by default


def tune(
    campaign: str | os.PathLike[str] | Mapping[str, Any] | Plan,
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
    plan = campaign if isinstance(campaign, Plan) else plan_campaign(campaign)
    if address := cluster_address(address):
        require_cluster(address)
    elif failure := _summary_if_nothing_runs_here(plan):
        return failure
    with ExitStack() as cluster:
        # A running cluster's workers start while the database is imported and opened.
        pool = _start_pool(plan, address, cluster) if address else None

        from farm.database.connection import UnavailableError
        from farm.database.recorder import Recorder
        from farm.database.store import open_store
        from farm.tracking.publisher import Publisher
        from farm.tracking.uris import checked_uri

        tracking_uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        checked_uri(tracking_uri)
        # The cache is small, since a large one helps only merges and pulls.
        store = open_store(database or os.environ.get("FARM_DATABASE"), create=True, cache_megabytes=2)
        with Publisher(store, tracking_uri) as publisher:
            run = store.start_run(plan.name, {"host": socket.gethostname(), "cluster": address or "private"})
            try:
                with Recorder(store, run) as recorder, cluster:
                    pool = pool or _start_pool(
                        plan, None, cluster
                    )  # a private cluster starts only once the database is open
                    summary = _run_driver(plan, pool, store, recorder, wait if address else 0, on_progress)
            except BaseException as error:
                with suppress(FarmError):
                    store.end_run(run, "failed" if isinstance(error, Exception) else "killed", {}, timeout=2)
                raise
            if recorder.backlog:
                summary.failures.append(
                    f"{store.name} has not taken the last records. They are safe in {recorder.spool}, "
                    "and the next `farm tune` here stores them."
                )
            summary.seconds = time.monotonic() - started
            with suppress(UnavailableError):
                store.end_run(run, "failed" if summary.failures else "finished", summary.as_stored(), timeout=5)
    summary.notes += filter(None, [publisher.problem])
    summary.link = publisher.link(run)
    if address and store.database.url.get_backend_name() == "sqlite":
        summary.notes.append(
            f"The results lie on {socket.gethostname()}, in {store.name}. To share them, set FARM_DATABASE and "
            "MLFLOW_TRACKING_URI to servers, and `farm merge` this database into that one."
        )
    return summary


def _start_pool(plan: Plan, address: str | None, cluster: ExitStack) -> "WorkerPool":
    """Joins or starts a Ray cluster, and starts its workers. Both last until `cluster` is closed."""
    cluster.enter_context(ray_session(address))
    from farm.cluster.pool import RayWorkerPool  # imports Ray, which reads the session's variables

    return cluster.enter_context(closing(RayWorkerPool(plan, is_private=address is None)))


def _run_driver(
    plan: Plan,
    pool: "WorkerPool",
    store: "Store",
    recorder: "Recorder",
    wait: float | None,
    on_progress: ProgressListener | None,
) -> Summary:
    from farm.driver.driver import Driver, HardwareWait
    from farm.driver.trials import TOO_DISTURBED

    if wait is None:
        hardware_wait = HardwareWait(_MISSING_HARDWARE_SECONDS, _LOST_HARDWARE_SECONDS)
    else:
        hardware_wait = HardwareWait(wait * 60, wait * 60)
    driver = Driver(plan, pool, store, recorder, hardware_wait)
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


def _summary_if_nothing_runs_here(plan: Plan) -> Summary | None:
    """Returns the campaign's failure if this machine can run none of it, so that no cluster or database is made."""
    inventory, unmet = take_inventory(), UnmetHardware(plan)
    for item, *_ in plan.groups:
        for hardware in classes_for(item, inventory):
            unmet.place(item, hardware)
    return Summary([], 0, unmet.problems([inventory]), unmet.notes()) if unmet.nothing_can_run else None
