"""Tests how a node's cores and GPUs are divided into slots."""

from dataclasses import replace

from farm.hardware.classes import parse_class
from farm.hardware.cpu import Core
from farm.hardware.gpus import Gpu
from farm.hardware.slots import Inventory

CPU, H100, L4 = map(parse_class, ("cpu-cascadelake-avx512_vnni-6t", "cuda-h100-sm90", "cuda-l4-sm89"))
TWO_SOCKETS = Inventory(
    "box",
    CPU,
    tuple(Core(number, number, number // 6) for number in range(12)),
    (Gpu(H100, "GPU-a", "2"), Gpu(L4, "GPU-b", "3"), Gpu(H100, "GPU-c", "5")),
)


def test_cpu_slots_are_disjoint_and_within_one_numa_node():
    assert [slot.device for slot in TWO_SOCKETS.slots(CPU.with_threads(4))] == ["cores 0,1,2,3", "cores 6,7,8,9"]
    assert TWO_SOCKETS.slots(CPU.with_threads(8)) == []


def test_each_gpu_is_a_slot_of_its_own_class_with_its_own_core():
    slots = TWO_SOCKETS.slots(H100) + TWO_SOCKETS.slots(L4)
    assert [slot.gpu.visible_as for slot in slots] == ["2", "5", "3"]
    assert len({slot.cores for slot in slots}) == 3
    assert all(TWO_SOCKETS.reserved_cores(slot) == slot.cores for slot in slots)


def test_cpu_slots_and_scarce_cores_are_not_reserved():
    assert TWO_SOCKETS.reserved_cores(TWO_SOCKETS.slots(CPU)[0]) == ()
    small = replace(TWO_SOCKETS, cores=TWO_SOCKETS.cores[:9])
    assert small.reserved_cores(small.slots(H100)[0]) == ()


def test_selectors_choose_classes():
    assert TWO_SOCKETS.classes() == [CPU, H100, L4]
    assert TWO_SOCKETS.classes("avx512", [2, 64]) == [CPU.with_threads(2)]
    assert TWO_SOCKETS.classes("avx2") == TWO_SOCKETS.classes("cpu-znver3-avx2-2t") == []
    assert replace(TWO_SOCKETS, offers=("cuda",)).classes() == [H100, L4]
