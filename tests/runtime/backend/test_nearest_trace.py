"""Tests serving an untuned shape with the trace of the nearest tuned one."""

from itertools import islice

import pytest
import torch

from farm import MissWarning
from farm.compiler.operators.catalog import operator
from farm.compiler.operators.functions import operator_function
from farm.compiler.schedules import expert_schedules
from farm.compiler.schedules.design_space import DesignSpace
from farm.compiler.tir.targets import target_for
from farm.compiler.tir.toolchain import TUNER_NAME, toolchain
from farm.compiler.tir.traces import candidate_of
from farm.compiler.tir.workloads import normalized, workload_of
from farm.runtime.backend import nearest_trace
from farm.runtime.backend import winners as model_winners
from farm.runtime.folder import PulledSection, PulledWinner, write_folder
from tests.support.metaschedule import cpu_site
from tests.support.models import assert_same, in_tvm, inference  # noqa: F401

HARDWARE = cpu_site(None).hardware


def product(m):
    return operator_function(operator("dense", {"m": m, "n": 64, "k": 32}))


def expert_winner(func, shape):
    (schedule,) = islice(expert_schedules(normalized(func), target_for(HARDWARE)), 1, 2)
    return PulledWinner(workload_of(func, "dense", shape), candidate_of(schedule), 1.0)


@pytest.fixture
def clock(monkeypatch):
    """Replaces the timers. The list holds the nearest trace's time, and then the default schedule's."""
    times = [1.0, 2.0]
    monkeypatch.setattr(nearest_trace, "timer", lambda device, call: (lambda time: lambda: time)(times.pop(0)))
    return times


def test_the_nearest_shapes_trace_is_used_if_it_is_faster(clock):
    winners = [expert_winner(product(m), {"m": m}) for m in (480, 24)]
    assert nearest_trace.try_nearest_trace(product(48), winners, HARDWARE).source is winners[1]
    clock += [1.0, 1.0]
    assert nearest_trace.try_nearest_trace(product(48), winners, HARDWARE) is None
    assert (
        nearest_trace.try_nearest_trace(operator_function(operator("softmax", {"m": 4, "n": 8})), winners, HARDWARE)
        is None
    )


def test_a_sampled_trace_is_refitted(clock):
    func = product(16)
    space = DesignSpace(normalized(func), HARDWARE, seed=0)
    schedule = next(filter(None, (space.apply(space.sample(plausible=True), seed) for seed in range(1, 20))))
    winner = PulledWinner(workload_of(func, "dense", {}), candidate_of(schedule), 1.0)
    assert nearest_trace.try_nearest_trace(product(12), [winner], HARDWARE).microseconds == 1.0


def test_a_trace_with_other_outputs_is_not_used(clock, monkeypatch):
    first_run, errors = nearest_trace._first_run, [1.0, 0.0]

    def miscompiled(*arguments):
        run, outputs = first_run(*arguments)
        return run, [outputs[0] + errors.pop(0)]

    monkeypatch.setattr(nearest_trace, "_first_run", miscompiled)
    assert nearest_trace.try_nearest_trace(product(48), [expert_winner(product(24), {})], HARDWARE) is None
    assert (errors, len(clock)) == ([], 2)


@pytest.mark.usefixtures("inference")
def test_the_backend_serves_the_nearest_trace_and_says_so(clock, tmp_path, monkeypatch):
    seen, look_up = [], model_winners.workload_key
    monkeypatch.setattr(model_winners, "workload_key", lambda func: seen.append(func) or look_up(func))

    def run(rows, winner):
        write_folder(tmp_path / "pulled", [PulledSection(HARDWARE, TUNER_NAME, toolchain(HARDWARE), [winner])])
        model, inputs = torch.nn.Conv2d(8, 32, 1), (torch.randn(1, rows, 2, 8).permute(0, 3, 1, 2),)
        torch._dynamo.reset()
        with pytest.warns(MissWarning) as caught:
            assert_same(in_tvm(model, database=tmp_path / "pulled"), model, *inputs)
        return " ".join(str(each.message) for each in caught)

    assert "near shape" not in run(24, expert_winner(product(24), {}))
    assert "1 on a near shape's schedule" in run(48, expert_winner(seen[0], {}))
