"""Tests, on described hosts, that the CPU class which is tuned by default is the one that is served by default."""

import os

import pytest
import torch

from farm.hardware import cpu
from farm.hardware.devices import device_class
from farm.hardware.slots import take_inventory

XEON = "vendor_id: GenuineIntel\ncpu family: 6\nmodel: 143\nflags: avx2 fma"
ALDER_LAKE = XEON.replace("143", "151")
V2_QUOTA = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "650000 100000"}
V1_QUOTA = {
    "proc/self/cgroup": "5:cpuset:/\n4:cpu,cpuacct:/pods/a/job\n0::/",
    "sys/fs/cgroup/cpu,cpuacct/pods/a/job/cpu.cfs_quota_us": "-1",
    "sys/fs/cgroup/cpu,cpuacct/pods/a/job/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/cpu,cpuacct/pods/a/cpu.cfs_quota_us": "1000000",
    "sys/fs/cgroup/cpu,cpuacct/pods/a/cpu.cfs_period_us": "100000",
}
E_CORES = {"sys/devices/cpu_atom/cpus": "4-15,20-31"}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Describes 16 cores of two hardware threads each, of which torch counts those in the affinity."""

    def describe(sockets=1, files=None, affinity=range(32), processor=lambda number: XEON):
        files = {"proc/cpuinfo": "\n\n".join(f"processor: {n}\n{processor(n)}" for n in range(32))} | (files or {})
        for number in range(32):
            core, folder = number % 16, f"sys/devices/system/cpu/cpu{number}"
            files[f"{folder}/topology/thread_siblings_list"] = f"{core},{core + 16}"
            files[f"{folder}/node{core * sockets // 16}"] = ""
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(cpu, "_ROOT", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(affinity))
        monkeypatch.setattr(torch, "get_num_threads", lambda: len({number % 16 for number in affinity}))
        return take_inventory(gpus=0)

    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TVM_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    return describe


@pytest.mark.parametrize(
    ("description", "threads"),
    [
        ({"sockets": 2}, 16),
        ({"sockets": 2, "affinity": range(8)}, 8),
        ({"sockets": 2, "files": V2_QUOTA}, 6),
        ({"sockets": 2, "files": V1_QUOTA}, 10),
        ({"files": E_CORES}, 4),
    ],
    ids=["two sockets", "one of two sockets", "pod", "cgroup v1", "hybrid"],
)
def test_the_default_class_is_tuned_and_served(host, description, threads):
    inventory = host(**description)
    (tuned,) = inventory.classes()
    assert tuned.threads == threads == len(inventory.slots(tuned)[0].cores)
    assert device_class("cpu") == tuned


def test_threads_that_the_user_chose_stand(host, monkeypatch):
    host(files=V2_QUOTA)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert device_class("cpu").threads == 2
    monkeypatch.setattr(torch, "get_num_threads", lambda: 12)
    monkeypatch.setenv("OMP_NUM_THREADS", "12")
    assert device_class("cpu").threads == 12


def test_openmp_binding_the_main_thread_does_not_cut_the_threads(host, monkeypatch):
    host(affinity=[0])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    assert device_class("cpu").threads == 16


def test_a_slot_crosses_numa_nodes_only_to_take_whole_ones(host):
    inventory = host(sockets=4)
    sizes = {threads: len(inventory.slots(inventory.cpu.with_threads(threads))) for threads in (3, 4, 6, 8, 16)}
    assert sizes == {3: 4, 4: 4, 6: 0, 8: 2, 16: 1}


def test_a_hybrid_processor_builds_on_all_cores_and_times_on_the_faster(host):
    inventory = host(files=E_CORES, processor=lambda number: ALDER_LAKE)
    assert len(inventory.cores) == 16
    assert [slot.device for slot in inventory.slots(inventory.cpu.with_threads(2))] == ["cores 0,1", "cores 2,3"]


def test_slower_cores_alone_are_another_class(host):
    inventory = host(files=E_CORES, affinity=range(4, 8), processor=lambda number: ALDER_LAKE)
    assert inventory.cpu.name == device_class("cpu").name == "cpu-atom_6_151-avx2-4t"


def test_an_arm_processor_is_named_after_its_faster_cores(host):
    capacities = {"sys/devices/system/cpu/cpu0/cpu_capacity": "400", "sys/devices/system/cpu/cpu8/cpu_capacity": "1024"}
    inventory = host(files=capacities, processor=lambda n: f"Features: asimd\nCPU part: 0xd0{'5b'[n % 16 // 8]}")
    assert inventory.cpu.name.endswith("_0xd0b-neon-8t")
