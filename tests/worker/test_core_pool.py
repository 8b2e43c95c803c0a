"""Tests which cores a worker uses for discovery, builds and searches."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from farm.hardware.classes import parse_class
from farm.hardware.cpu import Core, cpu_class, usable_cores
from farm.hardware.gpus import Gpu
from farm.hardware.slots import Inventory
from farm.tuners.protocol import Request
from farm.tuners.registry import tuners
from farm.worker.node import WorkerNode
from tests.support.clusters import TOY_TUNER, with_toy_tuner
from tests.support.plugin.toy_tuner import ToyEntry

# Waits until four processes run it at once, and returns how many did.
BARRIER = """
import os, pathlib, time

def wait_for_four():
    folder, deadline = pathlib.Path(__file__).parent, time.monotonic() + 20
    (folder / f"{os.getpid()}.arrived").touch()
    while len(arrived := list(folder.glob("*.arrived"))) < 4 and time.monotonic() < deadline:
        time.sleep(0.02)
    return len(arrived)
"""


@pytest.fixture
def toy_tuner(monkeypatch):
    monkeypatch.syspath_prepend(TOY_TUNER)
    monkeypatch.setenv("PYTHONPATH", with_toy_tuner(os.environ)["PYTHONPATH"])
    tuners.cache_clear()  # a process looks for its tuners once, and other tests share this one
    yield
    tuners.cache_clear()


@pytest.mark.usefixtures("toy_tuner")
def test_an_unused_gpu_takes_no_core_from_cpu_work(tmp_path, monkeypatch):
    monkeypatch.setenv("FARM_LOCKS", str(tmp_path / "locks"))
    (tmp_path / "barrier.py").write_text(BARRIER)
    hardware, gpu = cpu_class(1), Gpu(parse_class("cuda-h100-sm90"), "GPU-a", "0")
    cores = tuple(Core(usable_cores()[0].cpu, identity, 0) for identity in range(4))
    request = Request("a", {}, ToyEntry(toy="a", function="barrier.py:wait_for_four").model_dump(mode="json"))
    with (
        closing(WorkerNode(Inventory("box", hardware, cores, (gpu,)), tmp_path, tmp_path, "barrier")) as node,
        ThreadPoolExecutor(4) as threads,
    ):
        found = list(threads.map(lambda _: node.discover("toy", hardware, request), cores))
    assert [task.workload["definition"]["function"] for (task,) in found] == [4] * 4


@pytest.mark.usefixtures("toy_tuner")
def test_the_child_that_times_on_a_gpu_imports_the_users_code_during_discovery(tmp_path, monkeypatch):
    monkeypatch.setenv("FARM_LOCKS", str(tmp_path / "locks"))
    (tmp_path / "slow.py").write_text("import os\nopen(f'{os.getpid()}.imported', 'x').close()\nmark = os.getpid\n")
    gpu = Gpu(parse_class("cuda-h100-sm90"), "GPU-a", "0")
    cores = tuple(Core(usable_cores()[0].cpu, identity, 0) for identity in range(4))
    request = Request("a", {}, ToyEntry(toy="a", function="slow.py:mark").model_dump(mode="json"))
    with closing(WorkerNode(Inventory("box", cpu_class(1), cores, (gpu,)), tmp_path, tmp_path, "slow")) as node:
        (task,) = node.discover("toy", gpu.hardware, request)
        deadline = time.monotonic() + 20
        while len(importers := {int(file.stem) for file in tmp_path.glob("*.imported")}) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.02)
    assert len(importers - {task.workload["definition"]["function"]}) == 1


@pytest.mark.usefixtures("toy_tuner")
@pytest.mark.parametrize("cores_of_node", [4, 16])
def test_builds_that_hang_ahead_leave_a_core_to_the_present_task(tmp_path, monkeypatch, cores_of_node):
    monkeypatch.setenv("FARM_LOCKS", str(tmp_path / "locks"))
    gpu = Gpu(parse_class("cuda-h100-sm90"), "GPU-a", "0")
    cores = tuple(Core(usable_cores()[0].cpu, identity, 0) for identity in range(cores_of_node))
    inventory = Inventory("box", cpu_class(1), cores, (gpu,))
    (slot,) = inventory.slots(gpu.hardware)
    entries = [ToyEntry(toy="now"), ToyEntry(toy="later", stock=20, faults=dict.fromkeys(range(20), "build_hang"))]
    with ThreadPoolExecutor(1) as thread, closing(WorkerNode(inventory, tmp_path, tmp_path, "ahead")) as node:
        node.hold([slot], list(dict.fromkeys([*slot.cores, *cores]))[:4])
        (now,), (later,) = (
            node.discover("toy", gpu.hardware, Request("a", {}, x.model_dump(mode="json"))) for x in entries
        )
        node.build_stock_ahead(later, gpu.hardware)
        (trial,) = thread.submit(node.measure, now, slot, now.stock).result(timeout=30).records
    assert trial["outcome"] == "ok"
