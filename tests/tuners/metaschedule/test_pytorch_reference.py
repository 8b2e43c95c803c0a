"""Tests that operators and models' kernels are checked against PyTorch, on ordinary and on special values."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from tvm import tirx

from farm.compiler.graph.primfunc import prim_func
from farm.compiler.graph.program import lower
from farm.compiler.operators import functions
from farm.measure.outcomes import WrongResultError
from farm.tuners.metaschedule.tasks import function_task
from farm.tuners.metaschedule.tuner import TUNER
from tests.support.metaschedule import checked, cpu_site, discover, gpu_site

SITES = [cpu_site, pytest.param(gpu_site, marks=pytest.mark.gpu)]


def kernel_of(function, *inputs):
    (kernel,) = lower(
        make_fx(lambda *args: [function(*args)], tracing_mode="fake")(*inputs), [False] * len(inputs)
    ).kernels
    return kernel


def task_of(site, meant, *inputs, compiled=None):
    """Returns the task of the kernel for `meant`, as if the compiler had written that of `compiled` for it."""
    func = prim_func(kernel_of(compiled or meant, *inputs), site.hardware.kind)
    return function_task(func, site, name="kernel", shape={}, fused_kernel=kernel_of(meant, *inputs).describe())


X, IDS = torch.ones(16, 32), torch.ones(16, 32, dtype=torch.int32)
MISCOMPILED = {
    "another formula": (lambda x: x * 2, lambda x: x * 3, [X], "is wrong"),
    "a lost cast": (lambda x: x.bfloat16().float() * 2, lambda x: x * 2, [X], "is wrong"),
    "a lost NaN": (torch.relu, lambda x: torch.where(x > 0, x, x.clamp(0, 0).eq(1).float()), [X], "special"),
    "a clamped exp": (torch.exp, lambda x: x.clamp(max=80).exp(), [X], "special"),
    "infinity in a whole sum": (lambda x: x.sum(), lambda x: x.clamp(-1e30, 1e30).sum(), [X.flatten()], "special"),
    "no wrap-around": (lambda x, i: x + (i * 4), lambda x, i: x + i.float() * 4, [X, IDS], "special"),
}


@pytest.mark.parametrize("name", MISCOMPILED)
def test_a_fault_of_the_compiler_itself_is_found(name, tmp_path):
    meant, compiled, inputs, message = MISCOMPILED[name]
    site = cpu_site(tmp_path)
    with pytest.raises(WrongResultError, match=message):
        checked(task_of(site, meant, *inputs, compiled=compiled), site)


@pytest.mark.parametrize("make_site", SITES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("function", [lambda x, y: ((x @ y) * 30).floor(), lambda x, y: 1 / (x @ y + 1).tanh()])
def test_rounding_at_a_threshold_or_a_pole_is_not_wrong(function, dtype, make_site, tmp_path):
    site, x = make_site(tmp_path), torch.ones(64, 64, dtype=dtype)
    checked(task_of(site, function, x, x.clone()), site)


def test_an_operator_that_loses_nan_is_wrong(tmp_path, monkeypatch):
    def relu(x):
        return functions._map(x, lambda value: tirx.Select(value > 0, value, tirx.const(0, "float32")), "relu")

    monkeypatch.setitem(functions._ACTIVATIONS, "relu", relu)
    site = cpu_site(tmp_path)
    with pytest.raises(WrongResultError, match=r"special values.*not nan"):
        checked(discover(site, op="dense", shapes={"m": 1, "n": 8, "k": 8}, activation="relu"), site)


def test_a_stored_kernel_is_verified_by_the_check_that_tuned_it(tmp_path):
    site = cpu_site(tmp_path)
    task = task_of(site, torch.relu, X)
    assert TUNER.revive(task.workload, task.stock[0], site).cases[0].spec == task.cases[0].spec
