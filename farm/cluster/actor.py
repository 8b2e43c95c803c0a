"""Defines the Ray actor that hosts a campaign's worker on each node."""

import os
import threading
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import farm
from farm.cluster.session import REAL_HOME
from farm.errors import FarmError
from farm.hardware.classes import HardwareClass
from farm.hardware.slots import Inventory, take_inventory
from farm.records.types import Toolchain
from farm.worker.files import CampaignCopy, Origin
from farm.worker.scratch import Scratch

if TYPE_CHECKING:
    from farm.worker.node import WorkerNode


class WorkerActor:
    """Sets up a WorkerNode, and runs the driver's calls on it, each in a thread of its own.

    The pool calls `probe` first. If the campaign can use the node, `start`, `warm_up` and `toolchains` follow, and
    then `write_file` where the node needs the campaign's files.
    """

    def __init__(self) -> None:
        if home := os.environ.get(REAL_HOME):
            os.environ["HOME"] = home  # user code looks there for models and caches
        self._scratch: Scratch | None = None
        self._node: WorkerNode | None = None
        # That module is slow to import, so it loads in the background while `probe` waits for CUDA.
        threading.Thread(target=import_module, args=["farm.worker.node"]).start()

    def probe(self, cpus: int, gpus: int, skipped_cpus: int, version: str) -> Inventory:
        """Returns the node's hardware. Raises FarmError unless the node has the driver's `version` of farm."""
        if version != farm.__version__:
            raise FarmError(f"it has farm {farm.__version__}, and the driver has {version}")
        self._inventory = take_inventory(cpus, gpus, skipped_cpus)
        return self._inventory

    def start(self, campaign: str, origin: Origin) -> bool:
        """Makes the WorkerNode. Returns whether the node needs a copy of the campaign's files."""
        from farm.worker.node import WorkerNode

        self._scratch = Scratch()
        self._copy = None if origin.is_visible() else CampaignCopy(origin, self._scratch.path / "files")
        root = self._copy.root if self._copy else origin.root
        self._node = WorkerNode(self._inventory, root, self._scratch.path, campaign)
        return self._copy is not None

    def warm_up(self, tuner: str, hardware: HardwareClass) -> None:
        assert self._node
        self._node.warm_up(tuner, hardware)

    def toolchains(self, wanted: list[tuple[str, HardwareClass]]) -> dict[tuple[str, HardwareClass], Toolchain | str]:
        """Returns, for each tuner and class, its toolchain or a message that says why there is none."""
        from farm.worker.node import installed_toolchain

        found: dict[tuple[str, HardwareClass], Toolchain | str] = {}
        for tuner, hardware in wanted:
            try:
                found[tuner, hardware] = installed_toolchain(tuner, hardware)
            except Exception as error:
                found[tuner, hardware] = f"no toolchain for {tuner}: {error}"
        return found

    def write_file(self, path: Path, offset: int, data: bytes) -> None:
        """Writes one chunk into the node's copy of the campaign's files."""
        assert self._copy
        self._copy.write(path, offset, data)

    def call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        return function(self._node, *arguments, **keywords)

    def close(self) -> None:
        if self._node:
            self._node.close()
        if self._scratch:
            self._scratch.close()
