"""Tests how a TVM function's inputs are chosen and its candidates are checked."""

from dataclasses import replace

import pytest
import torch

from farm.compiler.tir.dataflow import Dataflow
from farm.compiler.tir.workloads import from_definition, workload_key
from farm.errors import InputError
from farm.measure.outcomes import UncheckableError, WrongResultError
from farm.tuners.metaschedule.references import reference_data
from farm.tuners.metaschedule.tasks import function_task
from farm.tuners.metaschedule.tuner import TUNER
from tests.support import tir_kernels
from tests.support.metaschedule import checked, cpu_site, discover, gpu_site

UNSCHEDULED = {"trace": [[], []]}
MATMUL = {"tir": "tir_kernels.py:matmul", "shapes": {"m": 5, "n": 7, "k": 3}}


@pytest.fixture
def site(tmp_path):
    return cpu_site(tmp_path)


def reference_of(task, site):
    func = from_definition(task.workload["definition"])
    return reference_data(func, Dataflow(func), task.cases[0].spec, site)


@pytest.mark.parametrize("name", ["two_outputs", "axpy", "gather", "log_ratio", "first_half"])
@pytest.mark.slow
def test_awkward_functions_pass_again_after_they_were_timed(name, site):
    kernel = checked(discover(site, tir=f"tir_kernels.py:{name}"), site)
    assert kernel.time() > 0
    kernel.check()


def test_outputs_are_found_by_what_is_written():
    flow, in_place = Dataflow(tir_kernels.two_outputs), Dataflow(tir_kernels.axpy)
    assert (flow.inputs, flow.outputs, flow.in_place) == ([1], [0, 2], [])
    assert (in_place.inputs, in_place.outputs, in_place.in_place) == ([0, 1], [1], [1])


def test_indices_cover_their_range_and_no_more(site):
    rows = reference_of(discover(site, tir="tir_kernels.py:gather"), site).inputs[1]
    assert set(rows.tolist()) == set(range(7))  # 6 * 4 + 3 is the last within 30


@pytest.mark.parametrize(
    ("fault", "message"),
    [("unwritten", "it is nan"), ("stale", "is wrong"), ("harmful", "changed input X"), ("overrun", "outside output")],
)
def test_a_faulty_kernel_is_caught_and_affects_no_other(fault, message, site):
    right, faulty = (discover(site, tir="tir_kernels.py:doubled", shapes={"fault": f}) for f in (None, fault))
    bench = TUNER.bench(right, site)
    checked(right, site, UNSCHEDULED, bench)
    with pytest.raises(WrongResultError, match=message):
        checked(faulty, site, UNSCHEDULED, bench)
    checked(right, site, UNSCHEDULED, bench)


def test_a_weight_that_is_packed_wrongly_is_caught(site):
    task = discover(site, op="dense", shapes={"m": 8, "n": 64, "k": 32})
    artifact = TUNER.build(task, task.stock[0], site)
    kernel = TUNER.bench(task, site).load(task.stock[0], artifact)
    ((packed,),) = (weights.values() for weights in kernel._packed)
    packed.copy_(packed.flip(-1))
    with pytest.raises(WrongResultError):
        kernel.check()


def test_a_reference_decides_and_has_its_own_digest(site):
    right, wrong = (
        discover(site, **MATMUL, reference=f"tir_kernels.py:{name}") for name in ("expected_matmul", "scaled_matmul")
    )
    checked(right, site)
    with pytest.raises(WrongResultError):
        checked(wrong, site)
    assert right.check["digest"] != wrong.check["digest"] and right.check["inputs"] == wrong.check["inputs"]


def test_the_digest_follows_what_a_reference_uses(site, monkeypatch):
    def digest():
        return discover(site, **MATMUL, reference="tir_kernels.py:scaled_matmul").check["digest"]

    before = digest()
    assert digest() == before
    monkeypatch.setattr("tir_kernels.SCALE", 1.0)
    assert digest() != before


def test_the_users_own_inputs_are_used(site):
    task = discover(site, **MATMUL, inputs="tir_kernels.py:identity_inputs")
    assert torch.equal(reference_of(task, site).inputs[0], torch.eye(5, 3))
    assert TUNER.revive(task.workload, task.stock[0], site) is None


def test_symbolic_extents_and_scalars_come_from_the_shape(site):
    data = reference_of(discover(site, tir="tir_kernels.py:symbolic", shapes={"n": 9, "factor": 3.0}), site)
    assert data.inputs[0].shape == (9,) and torch.equal(data.expected[1], data.inputs[0] * 3)


def test_a_function_of_zeros_is_uncheckable(site):
    with pytest.raises(UncheckableError, match="all zero"):
        TUNER.bench(discover(site, tir="tir_kernels.py:zeros"), site)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"tir": "tir_kernels.py:not_a_function"}, "not_a_function: expected a PrimFunc"),
        ({"tir": "tir_kernels.py:symbolic"}, "depends on n"),
        ({"tir": "tir_kernels.py:axpy", "shapes": {"n": 3}}, "has no variable 'n'"),
        ({"tir": "tir_kernels.py:calls_python"}, "call_packed"),
        (MATMUL | {"reference": "tir_kernels.py:transposed_matmul"}, r"shapes \[\[7, 5\]\], not \[\[5, 7\]\]"),
    ],
)
def test_bad_functions_are_explained(entry, message, site):
    with pytest.raises(InputError, match=message):
        TUNER.bench(discover(site, **entry), site)


def test_a_models_kernel_and_an_op_share_a_task(site):
    task = discover(site, op="dense", shapes={"m": 8, "n": 64, "k": 32})
    func = from_definition(task.workload["definition"]).with_attr("op_pattern", 4)
    same = function_task(func, site, name="model/linear", shape={}, weight=3, cold=True)
    assert same.workload["key"] == task.workload["key"]
    joined = replace(same, cases=same.cases + task.cases)
    bench = TUNER.bench(joined, site)
    assert bench.cache == "cold" and checked(joined, site, bench=bench).time() > 0


@pytest.mark.gpu
@pytest.mark.parametrize("most_host_points", [0, 1e9])
def test_gpu_kernels_are_checked_against_the_unscheduled_function(most_host_points, tmp_path, monkeypatch):
    monkeypatch.setattr("farm.tuners.metaschedule.references._MAX_HOST_POINTS", most_host_points)
    site = gpu_site(tmp_path)
    checked(discover(site, tir="tir_kernels.py:two_outputs"), site)


def test_keys_ignore_the_names_of_variables_only():
    key = workload_key(tir_kernels.matmul(4, 5, 6))
    assert workload_key(tir_kernels.matmul(4, 5, 6, names=("X", "Y", "C")).with_attr("global_symbol", "f")) == key
    assert workload_key(tir_kernels.matmul(4, 5, 6, names=("A", "B", "D"))) != key  # it names the block too
    assert workload_key(tir_kernels.matmul(4, 5, 7)) != key
    assert workload_key(tir_kernels.matmul(4, 5, 6).with_attr("layout_free_buffers", [1])) != key
