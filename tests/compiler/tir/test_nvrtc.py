"""Tests that CUDA is compiled without fast math."""

import pytest
import tvm_ffi

from farm.compiler.tir.targets import pass_context, target_for
from farm.compiler.tir.toolchain import toolchain
from farm.hardware.classes import parse_class

H100 = parse_class("cuda-h100-80gb-hbm3-sm90")
SOURCE = 'extern "C" __global__ void wave(float* x) { x[0] = sinf(x[1]); }'


@pytest.mark.skipif(toolchain(H100)["nvrtc"] == "absent", reason="NVRTC is not installed")
def test_tvm_compiles_an_exact_sine_and_other_users_of_nvrtc_are_left_alone():
    from cuda.bindings import nvrtc
    from tvm.support.nvcc import compile_cuda

    before = nvrtc.nvrtcCompileProgram
    with target_for(H100), pass_context():
        ours = tvm_ffi.get_global_func("tvm_callback_cuda_compile")(SOURCE)
        fast = compile_cuda(SOURCE, target_format="cubin", compiler="nvrtc")
    assert len(ours) > len(fast) + 1000  # an exact sine reduces its argument first
    assert nvrtc.nvrtcCompileProgram is before
