"""Tests what a campaign says of its own searches and gains."""

import pytest

from farm.driver.progress import Summary
from tests.support.plugin.toy_tuner import ToyTuner
from tests.support.simulated_node import Durations, SimulatedWorker, cpu_node
from tests.support.toys import toy

IMPROVING = {"count": 1000, "fastest": 1000}


def summary_of(run):
    return Summary(run.run().tasks, 0, [])


def test_each_search_says_how_it_ended_also_in_a_rerun(simulation):
    entries = [
        toy("small", count=3),
        toy("flat", count=1000, budget={"trials": 40}),
        toy("improving", **IMPROVING, budget={"trials": 40}),
        toy("starved", **IMPROVING, budget={"trials": 2}),
    ]
    for _ in range(2):
        summary = summary_of(simulation(*entries, nodes=[cpu_node("a")]))
        assert [task.search for task in summary.tasks] == ["exhausted", "converged", "unfinished", "unsearched"]
    unsearched, unfinished = summary.findings()
    assert "too small to search 1 of 4 tasks" in unsearched and "1 of 4 tasks had not converged" in unfinished


def test_a_task_that_has_tried_all_its_candidates_is_not_short_of_budget(simulation, monkeypatch):
    monkeypatch.setattr(ToyTuner, "candidate_count", lambda self, task: 2)
    summary = summary_of(simulation(toy("pair", count=2), budget={"trials": 2}, nodes=[cpu_node("a")]))
    assert summary.searches == {"exhausted": 1} and summary.findings()[0].startswith("Every winner's search")


def test_minutes_that_give_each_task_one_trial_are_reported(simulation):
    entries = (toy(f"t{number}", **IMPROVING) for number in range(8))
    node = cpu_node("a", durations=Durations(trial=10))
    summary = summary_of(simulation(*entries, budget={"minutes": 0.1}, nodes=[node]))
    assert summary.as_json()["searches"] == {"unsearched": 8}


def test_start_up_takes_nothing_from_minutes(simulation):
    def trials(name, discover):
        node = cpu_node("a", durations=Durations(discover=discover, trial=0.25))
        return simulation(toy(name, **IMPROVING), budget={"minutes": 0.25}, nodes=[node]).run().measured

    assert trials("slow start", 100) == trials("quick start", 1) > 40


@pytest.mark.parametrize(("fault", "roles"), [(None, ["part", "model"]), ("uncheckable", ["kernel", "model"])])
def test_a_kernel_is_a_part_only_of_a_model_that_has_a_winner(simulation, monkeypatch, fault, roles):
    monkeypatch.setattr(ToyTuner, "is_model", lambda self, workload: workload["name"] == "whole")
    entries = toy("kernel", weight=3), toy("whole", after="kernel", task_fault=fault)
    summary = summary_of(simulation(*entries, nodes=[cpu_node("a")]))
    assert [(task.role, task.weight) for task in summary.tasks] == list(zip(roles, [3, 1], strict=True))


def test_a_task_that_refines_a_models_winner_is_a_part_of_it(simulation, monkeypatch):
    monkeypatch.setattr(ToyTuner, "is_model", lambda self, workload: workload["name"] == "whole")
    summary = summary_of(simulation(toy("whole"), toy("launches", after="whole"), nodes=[cpu_node("a")]))
    assert [task.role for task in summary.tasks] == ["model", "part"]


def test_what_was_timed_on_a_busy_device_is_counted(simulation, monkeypatch):
    context = SimulatedWorker._context

    def disturbed(self, task, slot):
        return context(self, task, slot) | ({"slowdown": 1.5} if task.workload["name"] == "busy" else {})

    monkeypatch.setattr(SimulatedWorker, "_context", disturbed)
    summary = summary_of(simulation(toy("busy", count=5), toy("quiet"), nodes=[cpu_node("a")]))
    assert [task.gain.is_busy for task in summary.tasks] == [True, False]
    assert "during 1 final and 5 trials" in summary.findings()[-1]
