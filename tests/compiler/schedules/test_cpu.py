"""Checks that the CPU schedules compute the right results, and that their inner loops use the registers well."""

import itertools
import logging
import re

import pytest
import torch
import tvm
import tvm_ffi
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import s_tir, te, topi
from tvm.target import Target

from farm.compiler.executor.kernels import schedule_kernel
from farm.compiler.graph.builder import GraphBuilder
from farm.compiler.schedules import default_schedule, expert_schedules
from farm.compiler.tir.packing import split
from farm.hardware.cpu import cpu_class
from tests.compiler.schedules.functions import FUNCTIONS, conv, dense, gated_dense, quantized_dense
from tests.compiler.schedules.running import assert_same_output, replay
from tests.support.fused_kernels import assert_right as assert_kernel_right
from tests.support.fused_kernels import kernel_of, operand

HOST = Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu(), "num-cores": 2})
AVX2 = Target({"kind": "llvm", "mcpu": "znver3", "num-cores": 2})
AVX512 = Target({"kind": "llvm", "mcpu": "sapphirerapids", "num-cores": 16})
LEFT_AS_WRITTEN = ["without blocks", "running sum"]
QUANTIZED = [quantized_dense(37, 50, 302), conv(9, 16, 40, stride=2, dtype="uint8")]


def assert_right(sch, func):
    assert_same_output(replay(sch.trace, func).mod["main"], func, HOST)


def hottest_loop(func, target, instruction):
    """Returns the assembly of the default schedule's innermost loop that has the most of that instruction."""
    kernel, _ = split(default_schedule(func, target).mod["main"])
    assembly = tvm.tirx.build(kernel, target).inspect_source("asm")
    loops = re.findall(r"^(\.LBB\w+):.*\n((?:(?!\.LBB).*\n)*?)\tj\w+\t\1\n", assembly, re.MULTILINE)
    return max((body for _, body in loops), key=lambda body: body.count(instruction))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.slow
def test_the_default_is_right_after_a_round_trip_through_json(name, caplog):
    caplog.set_level(logging.DEBUG, "farm.compiler.schedules")
    func = FUNCTIONS[name]()
    before = tvm_ffi.structural_hash(func)
    assert_right(default_schedule(func, HOST), func)
    assert tvm_ffi.structural_hash(func) == before
    assert ("does not apply" in caplog.text) == (name in LEFT_AS_WRITTEN)


@settings(max_examples=8)
@given(
    shape=st.tuples(st.integers(1, 120), st.integers(1, 150), st.integers(1, 300)),
    weight=st.booleans(),
    transposed=st.booleans(),
    target=st.sampled_from([AVX2, AVX512]),
    rank=st.integers(0, 12),
)
@pytest.mark.slow
def test_any_member_of_the_family_is_right_on_any_shape(shape, weight, transposed, target, rank):
    func = dense(*shape, weight=weight, transposed=transposed)
    *_, sch = itertools.islice(expert_schedules(func, target), rank + 1)
    assert_right(sch, func)


@pytest.mark.parametrize(("name", "least"), [("conv", 10), ("layer norm", 3), ("dense of one element", 1)])
def test_a_family_starts_with_the_default_and_repeats_nothing(name, least):
    func = FUNCTIONS[name]()
    digests = [tvm_ffi.structural_hash(sch.mod) for sch in expert_schedules(func, AVX2)]
    assert digests[0] == tvm_ffi.structural_hash(default_schedule(func, AVX2).mod)
    assert least <= len(set(digests)) == len(digests) <= 40


@pytest.mark.parametrize(("target", "register", "least"), [(AVX2, "ymm", 36), (AVX512, "zmm", 36)])
@pytest.mark.parametrize(
    "func",
    [dense(128, 3072, 768), dense(197, 1000, 768), conv(7, 512, 512), dense(53, 96, 768), gated_dense(128, 2048, 768)],
)
def test_the_accumulators_stay_in_the_widest_registers(func, target, register, least):
    loop = hottest_loop(func, target, "vfmadd")
    assert len(re.findall(rf"vfmadd.*%{register}", loop)) >= least
    assert not re.search(r"vmov\w+\t%[yz]mm\d+, .*\(", loop)


@pytest.mark.parametrize("target", [AVX2, AVX512])
def test_a_shallow_convolution_gets_tiles_that_stay_within_a_row_of_the_image(target):
    script = default_schedule(conv(224, 3, 32, stride=2), target).mod.script()
    assert 112 % int(re.search(r"_init in T.unroll\((\d+)\)", script)[1]) == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_strided_pool_of_narrow_floats_makes_no_padded_copy(dtype):
    builder = GraphBuilder()
    args = [operand(2, 9, 13, 24, dtype=dtype), (3, 3), (2, 2), (1, 1), (1, 1), False]
    builder.in_tvm("anchor", "max_pool", args, (2, 5, 7, 24), dtype)
    kernel = kernel_of(builder)
    assert "pad" not in schedule_kernel(kernel, None, cpu_class(2))[0].script()
    assert_kernel_right(kernel, {})


def test_only_a_layout_free_weight_with_one_reader_is_packed_ahead():
    def packed(func):
        return list(split(default_schedule(func, AVX2).mod["main"])[1])

    assert packed(dense(26, 53, 64)) == packed(FUNCTIONS["depthwise conv"]()) == [1]
    assert packed(dense(26, 53, 64, weight=False)) == packed(FUNCTIONS["shared weight"]()) == []


@pytest.mark.parametrize("func", QUANTIZED)
@pytest.mark.slow
def test_bytes_are_multiplied_with_vnni(func):
    assert hottest_loop(func, AVX512, "vpdpbusd").count("vpdpbusd") >= 4
    plain = [step for step in default_schedule(func, AVX512).trace.insts if step.kind.name != "Tensorize"]
    assert_same_output(replay(s_tir.Trace(plain, {}), func).mod["main"], func, HOST)


@pytest.mark.avx512
@pytest.mark.parametrize("func", QUANTIZED)
def test_vnni_is_right_on_the_real_instruction(func):
    assert_right(default_schedule(func, HOST), func)


def test_a_symbolic_shape_still_runs_in_parallel():
    x = te.placeholder((te.var("rows"), 64))
    assert "T.parallel" in default_schedule(te.create_prim_func([x, topi.nn.softmax(x)]), AVX2).mod.script()
