"""Tests that the driver's work for each task grows with neither the campaign nor the cluster."""

from collections import Counter

import pytest

from farm.driver.task_queue import TaskQueue
from tests.support.simulated_node import Durations, SimulatedWorker, cpu_node
from tests.support.toys import toy


def count_calls(monkeypatch, owner, *names):
    calls = Counter()
    for name in names:
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments, m=method: calls.update([m.__name__]) or m(*arguments))
    return calls


@pytest.mark.parametrize("budget", [{}, {"minutes": 50}])
def test_a_task_is_looked_at_only_when_it_has_changed(simulation, monkeypatch, budget):
    calls = count_calls(monkeypatch, TaskQueue, "_finish_search", "_dispatch", "_request_candidates")
    run = simulation(*(toy(f"t{n}", count=2) for n in range(60)), budget=budget, nodes=[cpu_node("a")]).run()
    assert [task.stage for task in run.tasks] == ["done"] * 60
    assert calls.total() < 50 * 60


def test_a_large_cluster_is_used_and_only_a_tasks_own_workers_hear_of_its_end(simulation, monkeypatch):
    calls = count_calls(monkeypatch, SimulatedWorker, "release", "propose", "measure", "final")
    nodes = [cpu_node(f"n{number}") for number in range(70)]
    run = simulation(*(toy(f"t{n}", count=8) for n in range(40)), nodes=nodes).run()
    assert run.measured == 40 * 8 and all(task.stage == "done" for task in run.tasks)
    assert all(node.uses for node in nodes)
    used = {(node.name, use.task) for node in nodes for use in node.uses}
    assert len(used) <= calls["release"] <= len(used) + 40  # each task also has a searcher's worker


def test_a_task_that_waits_for_a_slot_is_left_alone(simulation, monkeypatch):
    calls = count_calls(monkeypatch, TaskQueue, "_finish_search")
    entries = (toy(f"t{n}", count=3) for n in range(20))
    run = simulation(*entries, nodes=[cpu_node("a", durations=Durations(trial=10))]).run()
    assert [task.stage for task in run.tasks] == ["done"] * 20
    assert calls.total() < 10 * 20
