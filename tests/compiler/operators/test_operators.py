"""Tests the built-in operators against PyTorch."""

from dataclasses import replace

import pytest
import torch

from farm.compiler.operators.catalog import Operator
from farm.compiler.operators.functions import operator_function
from farm.compiler.templates.choice import template_of
from farm.compiler.tir.build import BuiltFunction
from farm.compiler.tir.packing import split
from farm.compiler.tir.targets import target_for
from farm.compiler.tir.workloads import from_definition
from farm.hardware.classes import parse_class
from farm.tuners.metaschedule.tuner import TUNER
from farm.tuners.protocol import Knowledge
from tests.support.emulated_instructions import amx_class
from tests.support.metaschedule import CONV, checked, cpu_site, discover, gpu_site, take

DENSE = {"m": 13, "n": 50, "k": 31}
ROWS = {"m": 5, "n": 37}
WINDOW = {"kernel_size": [3, 2], "stride": [2, 1], "padding": [1, 0], "dilation": [1, 2]}
DEPTHWISE = {"batch": 1, "channels": 12, "height": 8, "width": 9} | WINDOW
ENTRIES = [
    {"op": "dense", "shapes": DENSE, "bias": True, "activation": "gelu"},
    {"op": "dense", "shapes": DENSE, "dtype": "float16", "activation": "tanh"},
    {"op": "dense", "shapes": {"m": 32, "n": 48, "k": 64}, "dtype": "int8", "bias": True, "activation": "relu"},
    {"op": "dense", "shapes": DENSE, "dtype": "uint8"},
    {"op": "batch_matmul", "shapes": DENSE | {"batch": 3}, "bias": True, "activation": "sigmoid"},
    {"op": "conv2d", "shapes": CONV | WINDOW, "bias": True, "activation": "silu"},
    {"op": "conv2d", "shapes": CONV, "dtype": "int8"},
    {"op": "conv2d", "shapes": CONV, "dtype": "float16"},
    {"op": "depthwise_conv2d", "shapes": DEPTHWISE, "activation": "relu6"},
    {"op": "dense", "shapes": {"m": 4, "n": 16, "k": 9000}, "bias": True},
    {"op": "dense", "shapes": DENSE, "dtype": "bf16", "bias": True, "activation": "relu6"},
    {"op": "conv2d", "shapes": CONV, "dtype": "bfloat16", "activation": "gelu"},
    {"op": "depthwise_conv2d", "shapes": DEPTHWISE, "dtype": "bfloat16"},
    {"op": "softmax", "shapes": ROWS, "dtype": "bfloat16"},
    {"op": "layer_norm", "shapes": ROWS, "dtype": "bfloat16"},
    {"op": "softmax", "shapes": ROWS},
    {"op": "softmax", "shapes": {"m": 1, "n": 1}, "dtype": "float16"},
    {"op": "layer_norm", "shapes": ROWS | {"eps": "1e-2"}},
    {"op": "layer_norm", "shapes": ROWS, "dtype": "float16", "bias": False},
]
SITES = [cpu_site, pytest.param(gpu_site, marks=pytest.mark.gpu)]


@pytest.mark.parametrize("make_site", SITES)
@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: f"{entry['op']}-{entry.get('dtype', 'float32')}")
def test_the_default_schedule_agrees_with_pytorch(entry, make_site, tmp_path):
    site = make_site(tmp_path)
    task = discover(site, **entry)
    bench = TUNER.bench(task, site)
    assert checked(task, site, bench=bench).time() > 0
    name, sample = bench.baseline()
    assert name.startswith("pytorch") and sample() > 0


PRODUCTS = [x for x in ENTRIES if x["op"] in ("dense", "batch_matmul", "conv2d") and x.get("dtype") != "float16"]


@pytest.mark.parametrize("entry", PRODUCTS, ids=lambda entry: f"{entry['op']}-{entry.get('dtype', 'float32')}")
def test_the_template_agrees_with_pytorch_on_a_class_with_amx(entry, tmp_path):
    site = replace(cpu_site(tmp_path), hardware=amx_class(torch.get_num_threads()))
    # With VNNI in its class, an operator of signed bytes takes one more argument, which the template must skip.
    with_vnni = replace(site.hardware, features=(*site.hardware.features, "vnni"))
    task = discover(replace(site, hardware=with_vnni), **entry)
    candidate = template_of(task.workload["definition"], site.hardware).default
    assert candidate["micro_kernel"].startswith("amx") == ("dtype" in entry)
    checked(task, site, candidate)


def test_a_long_product_is_exact_even_when_it_is_added_up_in_order(tmp_path):
    func = operator_function(Operator("dense", {"m": 1, "n": 1, "k": 500_000}, "float32", False, None))
    x, out = torch.full((1, 500_000), 0.1), torch.empty(1, 1)
    BuiltFunction.from_scheduled(split(func), target_for(cpu_site(tmp_path).hardware)).main(x, x.clone(), out)
    assert out.item() == pytest.approx(5000, rel=1e-6)


def test_a_softmax_reaches_the_subnormal_numbers(tmp_path):
    site = cpu_site(tmp_path)
    task = discover(site, op="softmax", shapes={"m": 1, "n": 256})
    built = BuiltFunction.from_trace(
        from_definition(task.workload["definition"]), task.stock[0], target_for(site.hardware)
    )
    x, out = torch.linspace(-127.5, 0, 256)[None], torch.empty(1, 256)
    x[0, 0] = -torch.inf
    built.main(x, out)
    torch.testing.assert_close(out, x.softmax(1), rtol=1e-5, atol=2e-45)


@pytest.mark.parametrize(("op", "shape"), [("dense", {"m": 32, "n": 64, "k": 64}), ("conv2d", CONV)])
@pytest.mark.slow
def test_signed_bytes_use_vnni_where_the_class_has_it(op, shape, tmp_path):
    here = cpu_site(tmp_path)
    there = replace(here, hardware=parse_class("cpu-sapphirerapids-avx512_vnni_bf16_amx-4t"))
    task = discover(there, op=op, shapes=shape, dtype="int8", bias=True)
    built = BuiltFunction.from_trace(
        from_definition(task.workload["definition"]), task.stock[0], target_for(there.hardware)
    )
    assert "vpdpbusd" in built.module.inspect_source("asm")
    # The unsigned form of the function is right on any processor.
    checked(TUNER.revive(task.workload, task.stock[0], here), here)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_sampled_gpu_candidates_are_right(dtype, tmp_path):
    site = gpu_site(tmp_path)
    task = discover(site, op="dense", shapes={"m": 256, "n": 256, "k": 128}, dtype=dtype, bias=True)
    bench = TUNER.bench(task, site)
    for candidate in take(TUNER.searcher(task, Knowledge(), site), 56)[-3:]:
        assert checked(task, site, candidate, bench).time() > 0
