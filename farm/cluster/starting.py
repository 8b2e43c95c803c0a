"""Starts a worker's actor, and prepares it for a campaign. This waits for the actor, so it runs in its own thread."""

from typing import Any

import ray

import farm
from farm.campaign.placement import needed_toolchains
from farm.campaign.plan import Plan
from farm.cluster.calls import silent_seconds
from farm.cluster.protocol import Worker
from farm.errors import FarmError
from farm.hardware.slots import Inventory
from farm.worker.files import chunks, origin_of

_START_SECONDS = 900  # for any one step; a job's runtime environment may have to be installed first
_INSTALLING = {"pip", "uv", "conda", "image_uri", "container", "working_dir", "py_modules"}
_MAX_CHUNKS_IN_FLIGHT = 4  # of the campaign's files, to each node


def await_actor(actor: Any) -> None:
    """Waits for a new actor's first answer."""
    installs = _INSTALLING.intersection(ray.get_runtime_context().runtime_env)
    ray.get(actor.pulse.remote(), timeout=_START_SECONDS if installs else max(60.0, silent_seconds()))


def probe(actor: Any, cpus: int, gpus: int, skipped_cpus: int) -> Inventory:
    return _result(actor, actor.probe.remote(cpus, gpus, skipped_cpus, farm.__version__))


def prepare(worker: Worker, actor: Any, plan: Plan, warms_up: bool) -> None:
    """Starts the worker's node, reads its toolchains, and sends the campaign's files if it cannot see them."""
    needed = needed_toolchains(plan, worker.inventory)
    if not needed:
        return
    origin = origin_of(plan.sources, bool(ray.get_runtime_context().runtime_env.get("working_dir")))
    needs_files = _result(actor, actor.start.remote(plan.name, origin, worker.inventory))
    for tuner, hardware in needed if warms_up else ():
        actor.warm_up.remote(tuner, hardware)  # not awaited
    if not worker.toolchains:
        found = _result(actor, actor.toolchains.remote(list(needed)))
        for (tuner, hardware), toolchain in found.items():
            if (
                (why := worker.inventory.compile_problem(hardware))
                and isinstance(toolchain, dict)
                and "nvrtc" in toolchain
            ):
                found[tuner, hardware] = f"no toolchain for {tuner}: {why}"
        worker.toolchains = {key: toolchain for key, toolchain in found.items() if not isinstance(toolchain, str)}
        worker.toolchain_errors = sorted({why for why in found.values() if isinstance(why, str)})
    if not worker.toolchains:
        raise FarmError(worker.toolchain_errors[0])
    in_flight: list[Any] = []
    for chunk in chunks(plan.sources) if needs_files else ():
        in_flight.append(actor.write_file.remote(*chunk))
        if len(in_flight) > _MAX_CHUNKS_IN_FLIGHT:
            _result(actor, in_flight.pop(0))
    for written in in_flight:
        _result(actor, written)


def _result(actor: Any, reference: Any) -> Any:
    """Returns a call's result. Raises TimeoutError if the actor stops answering, or the call takes far too long."""
    for _ in range(_START_SECONDS):
        if ray.wait([reference], timeout=1)[0]:
            return ray.get(reference)
        if not ray.wait([actor.pulse.remote()], timeout=silent_seconds())[0]:
            break
    raise TimeoutError("its worker hung while it was starting")
