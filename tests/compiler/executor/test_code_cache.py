"""Tests that kernels come back from the cache on disk as they were built, and only for the same key and tools."""

import subprocess
import sys
import tempfile

import pytest
import torch
from tvm.target import Target

import farm
from farm.compiler.executor import code_cache, kernels, machine_code
from farm.compiler.executor.code_cache import get_function, get_value, put_function, put_value
from farm.compiler.operators.catalog import operator
from farm.compiler.operators.functions import operator_function
from farm.compiler.schedules import default_schedule
from farm.compiler.tir.build import BuiltFunction
from farm.compiler.tir.nvrtc import NO_FAST_MATH
from farm.compiler.tir.openmp import share_torch_threads
from farm.compiler.tir.packing import split
from farm.compiler.tir.targets import runtime_threads, target_for
from farm.compiler.tir.workloads import normalized
from farm.hardware.classes import parse_class
from farm.hardware.devices import device_class
from tests.support.metaschedule import cpu_site, discover, pull
from tests.support.models import DEVICES, assert_same, conv_net, in_tvm

pytestmark = [pytest.mark.usefixtures("inference"), pytest.mark.filterwarnings("error::RuntimeWarning")]


def built_for(target, op="dense", **options):
    shape = {"m": 6, "n": 64} | ({"k": 32} if op == "dense" else {})
    func = normalized(operator_function(operator(op, shape, **options)))
    share_torch_threads(runtime_threads())
    scheduled = split(default_schedule(func, target).mod["main"])
    return BuiltFunction.from_scheduled(scheduled, target, takes_scratch=True)


def target_of(device):
    return target_for(device_class(torch.empty(0, device=device).device, runtime_threads))


@pytest.fixture
def builds(monkeypatch):
    """Returns a list that gains an item for each kernel that is built, and empties the cache in memory."""
    made, build = [], BuiltFunction.from_scheduled
    monkeypatch.setattr(BuiltFunction, "from_scheduled", lambda *args, **kw: made.append(1) or build(*args, **kw))
    kernels._cache_entry.cache_clear()
    return made


@pytest.mark.parametrize("device", DEVICES)
def test_a_kernel_comes_back_with_its_packers_and_scratch_and_gives_the_same_bits(device):
    built = built_for(target_of(device), dtype="float16", bias=True, activation="gelu")
    assert get_function("dense") is None
    versions = [built, put_function("dense", built), get_function("dense")]
    inputs = [torch.randn(shape, device=device).half() for shape in ((6, 32), (64, 32), (64,))]
    outputs = [torch.empty(6, 64, device=device).half() for _ in versions]
    for each, output in zip(versions, outputs, strict=True):
        arguments = [each.packers[n](x) if n in each.packers else x for n, x in enumerate(inputs)]
        scratch = [layout.empty(device) for layout in each.scratch]
        each.main(*arguments, output, *scratch)
        assert torch.equal(output, outputs[0]) and each.scratch == built.scratch
        assert [(x.key, x.layout) for x in each.packers.values()] == [(x.key, x.layout) for x in built.packers.values()]
        with pytest.raises((TypeError, ValueError), match="float16"):
            each.main(*arguments, output.float(), *scratch)
    assert device == "cuda" or built.packers
    torch.testing.assert_close(
        outputs[0], torch.nn.functional.gelu(torch.nn.functional.linear(*inputs)), atol=0.02, rtol=0.01
    )


def test_scratch_layouts_are_kept():
    built = built_for(target_of("cpu"), "softmax")
    built.scratch.append(code_cache.Layout((3, 5), torch.bfloat16))
    put_function("softmax", built)
    assert get_function("softmax").scratch == built.scratch


@pytest.mark.parametrize(
    "machine", [{"mtriple": "x86_64-linux-gnu", "mcpu": "sapphirerapids"}, {"mtriple": "aarch64-linux-gnu"}]
)
def test_other_processors_code_assembles(machine, tmp_path):
    built = built_for(Target({"kind": "llvm", "num-cores": 2} | machine), dtype="int8")
    machine_code.from_json(machine_code.to_json(built.module)).write_to_file(str(tmp_path / "kernel.o"))
    assert b"__tvm_ffi_main" in (tmp_path / "kernel.o").read_bytes()


def test_a_gpus_kernels_are_saved_with_the_host_code():
    saved = machine_code.to_json(built_for(target_for(parse_class("cuda-h100-sm90"))).module)
    assert [kind for kind, _ in saved["devices"]] == ["cuda"] and "@__tvm_ffi__library_ctx = global" in saved["host"]


def test_a_kernel_runs_uncached_when_there_is_no_room_for_a_temporary_file(monkeypatch, tmp_path):
    built = built_for(target_of("cpu"), "softmax")
    put_function("stored", built)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.warns(RuntimeWarning, match="cannot take a kernel"):
        assert put_function("new", built) is built
    assert get_function("stored") is None


def test_a_value_is_found_only_under_its_key_with_the_same_source_and_tools(monkeypatch):
    put_value({"graph": 1, "shape": [2, 3]}, {"is_right": False, "error": float("inf")})
    key = {"shape": (2, 3), "graph": 1}
    assert get_value(key) == {"is_right": False, "error": float("inf")}
    assert get_value(key | {"graph": 2}) is None and get_function(key) is None
    for name in ("farm", "torch", "tvm", "tvm_ffi"):
        with monkeypatch.context() as patch:
            patch.setitem(code_cache._VERSIONS, name, code_cache._VERSIONS[name] + "+1")
            assert get_value(key) is None
    monkeypatch.setenv("TVM_CUDA_NVRTC_EXTRA_OPTS", "--use_fast_math")
    assert get_value(key) is None


def test_any_edit_to_the_source_changes_its_digest_and_running_it_does_not(tmp_path):
    (tmp_path / "compiler" / "__pycache__").mkdir(parents=True)
    digests = []
    for name, text in [("rules.py", "a = 1"), ("rules.py", "a = 2"), ("__pycache__/rules.pyc", "")]:
        (tmp_path / "compiler" / name).write_text(text)
        digests.append(list(code_cache._sources(tmp_path)))
    assert digests[0] != digests[1] == digests[2]


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_is_built_once_for_each_choice_of_options(device, builds):
    model, (x,) = conv_net()
    counts = []
    for options in ({}, {}, {"opt_level": 1}):
        torch._dynamo.reset()
        kernels._cache_entry.cache_clear()
        assert_same(in_tvm(model.to(device), **options), model, x.to(device), tolerance=2e-4)
        counts.append(len(builds))
    assert 0 < counts[0] == counts[1] < counts[2]


def test_what_was_stored_after_a_cuda_build_is_found_before_the_next_starts_first(monkeypatch):
    monkeypatch.setenv(NO_FAST_MATH, "1")
    put_value("checked", True)
    monkeypatch.delenv(NO_FAST_MATH)
    assert get_value("checked")


def test_a_bad_size_is_an_error_and_no_fallback(monkeypatch):
    monkeypatch.setenv("FARM_CACHE_SIZE", "plenty")
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="FARM_CACHE_SIZE should be a size"):
        in_tvm(torch.sin)(torch.ones(3))


PROGRAM = """
import os, sys, torch, farm
from farm.compiler.tir.build import BuiltFunction

BuiltFunction.from_scheduled = None
x, weight = torch.randn(64, 256), torch.randn(256, 256)
expected = x @ weight.t()
x.repeat(99, 1).sum()  # which starts torch's threads
before = len(os.listdir("/proc/self/task"))
kernel = farm.load(sys.argv[1], "dense")
torch.testing.assert_close(kernel(x, weight), expected, atol=1e-3, rtol=1e-3)
print(len(os.listdir("/proc/self/task")) - before)
"""


@pytest.mark.slow
def test_a_restart_with_no_compiler_loads_a_kernel_that_runs_on_torchs_threads(tmp_path, monkeypatch):
    site = cpu_site(tmp_path)
    folder = pull(tmp_path / "pulled", site, [discover(site, op="dense", shapes={"m": 64, "n": 256, "k": 256})])
    monkeypatch.setenv("PATH", str(tmp_path))
    farm.load(folder, "dense")
    done = subprocess.run([sys.executable, "-c", PROGRAM, folder], capture_output=True, text=True)
    assert done.stdout == "0\n", done.stderr
