"""The Ray actor on each node."""

import os
import threading
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import farm
from farm.cluster import transit
from farm.cluster.session import REAL_HOME
from farm.errors import FarmError
from farm.hardware.classes import HardwareClass
from farm.hardware.slots import Inventory, take_inventory
from farm.records.types import Toolchain
from farm.worker.files import CampaignCopy, Origin
from farm.worker.scratch import Scratch

if TYPE_CHECKING:
    from farm.worker.node import WorkerNode


class Worker:
    def __init__(self) -> None:
        if home := os.environ.get(REAL_HOME):
            os.environ["HOME"] = home  # user code looks there for models and caches
        self._scratch: Scratch | None = None
        self._node: WorkerNode | None = None
        threading.Thread(target=import_module, args=["farm.worker.node"]).start()  # while the probe waits for CUDA

    def probe(self, cpus: int, gpus: int, skipped_cpus: int, version: str) -> Inventory:
        if version != farm.__version__:
            raise FarmError(f"it has farm {farm.__version__}, and the driver has {version}")
        self._inventory = take_inventory(cpus, gpus, skipped_cpus)
        return self._inventory

    def toolchains(self, wanted: list[tuple[str, HardwareClass]]) -> dict[tuple[str, HardwareClass], Toolchain | str]:
        """For each tuner and class, its toolchain or why there is none."""
        from farm.worker.node import installed_toolchain

        found: dict[tuple[str, HardwareClass], Toolchain | str] = {}
        for tuner, hardware in wanted:
            try:
                found[tuner, hardware] = installed_toolchain(tuner, hardware)
            except Exception as error:
                found[tuner, hardware] = f"no toolchain for {tuner}: {error}"
        return found

    def enlist(self, campaign: str, origin: Origin) -> bool:
        """Returns whether it needs the campaign's files."""
        from farm.worker.node import WorkerNode

        self._scratch = Scratch()
        self._mirror = None if origin.is_visible() else CampaignCopy(origin, self._scratch.path / "files")
        root = self._mirror.root if self._mirror else origin.root
        self._node = WorkerNode(self._inventory, root, self._scratch.path, campaign)
        return self._mirror is not None

    def receive(self, path: Path, offset: int, data: bytes) -> None:
        assert self._mirror
        self._mirror.write(path, offset, data)

    def call(self, method: str, *arguments: Any) -> Any:
        return transit.call(self._node, method, *arguments)

    def close(self) -> None:
        if self._node:
            self._node.close()
        if self._scratch:
            self._scratch.close()
