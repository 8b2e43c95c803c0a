"""Tests when the driver has a task's stock built before a slot has room for it."""

import pytest

from farm.driver.building_ahead import MOST_TASKS_AHEAD
from farm.hardware.classes import parse_class
from farm.hardware.cpu import Core
from farm.hardware.gpus import Gpu
from farm.hardware.slots import Inventory
from tests.support.plugin.toy_tuner import ToyTuner
from tests.support.simulated_node import CPU, SimulatedNode, cpu_node
from tests.support.toys import toy


@pytest.fixture(autouse=True)
def _toys_on_gpus(monkeypatch):
    monkeypatch.setattr(ToyTuner, "kinds", ("cpu", "cuda"))


def gpu_node(name):
    cores, gpu = (Core(0, 0, 0), Core(1, 1, 0)), Gpu(parse_class("cuda-h100-sm90"), name, "0")
    return SimulatedNode(Inventory(name, parse_class(CPU), cores, (gpu,)))


def test_a_lone_gpu_worker_builds_only_untried_stock_ahead(simulation):
    first, second = gpu_node("a"), gpu_node("a")
    simulation(toy("old", stock=2, hardware="cuda"), nodes=[first]).run()
    simulation(
        toy("old", stock=2, hardware="cuda", count=12), toy("new", stock=2, hardware="cuda"), nodes=[second]
    ).run()
    assert (first.built_ahead, second.built_ahead) == (["old"], ["new"])


@pytest.mark.parametrize(("hardware", "count"), [("cuda", 2), ("cpu", 1)])
def test_nothing_is_built_ahead_on_several_workers_or_on_a_cpu(simulation, hardware, count):
    nodes = [(gpu_node if hardware == "cuda" else cpu_node)(name) for name in "ab"[:count]]
    assert simulation(toy("a", stock=2, hardware=hardware), nodes=nodes).run().measured
    assert not any(node.built_ahead for node in nodes)


def test_only_the_next_few_tasks_are_built_ahead(simulation):
    node, names, leads = gpu_node("a"), [f"task{number}" for number in range(3 * MOST_TASKS_AHEAD)], []

    def note_lead(describe):
        leads.append(len(set(node.built_ahead) - {use.task for use in node.uses}))

    simulation(*(toy(name, stock=2, count=2, hardware="cuda") for name in names), nodes=[node]).run(note_lead)
    assert node.built_ahead == names and 0 < max(leads) <= MOST_TASKS_AHEAD
