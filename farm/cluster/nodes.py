"""Lists the hardware classes that each node offers, for `farm nodes`."""

import sys
from contextlib import closing, redirect_stdout

from farm.canonical import Json
from farm.cluster.session import cluster_address, ray_session, require_cluster
from farm.hardware.classes import HardwareClass
from farm.hardware.slots import Inventory, take_inventory


def list_nodes(address: str | None) -> list[Json]:
    """Returns a row for each class of each node, and for each unusable node. With no cluster, probes this machine."""
    if not (address := cluster_address(address)):
        return _rows(take_inventory())
    require_cluster(address)
    with redirect_stdout(sys.stderr), ray_session(address):  # Ray prints when a node dies
        from farm.cluster.pool import RayWorkerPool  # imports Ray, which reads the session's variables

        with closing(RayWorkerPool(None)) as pool:
            while pool.is_starting:
                pool.poll(0.2)
    inventories = sorted((worker.inventory for worker in pool.workers.values()), key=lambda each: each.name)
    return [row for inventory in inventories for row in _rows(inventory)] + [
        {"node": pool.hosts[node], "hardware": None, "slots": 0, "problem": f"unusable: {why}"}
        for node, why in pool.unusable.items()
    ]


def _problem(inventory: Inventory, hardware: HardwareClass) -> str | None:
    why = inventory.compile_problem(hardware)
    return why and f"cannot compile TVM kernels: {why}"


def _rows(inventory: Inventory) -> list[Json]:
    classes = inventory.classes() + inventory.classes("interpreter")
    problem = f"unusable: it has none of FARM_HARDWARE={','.join(inventory.offers)}"
    return [
        {
            "node": inventory.name,
            "hardware": hardware.name,
            "slots": len(inventory.slots(hardware)),
            "problem": _problem(inventory, hardware),
        }
        for hardware in classes
    ] or [{"node": inventory.name, "hardware": None, "slots": 0, "problem": problem}]
