"""Checks the CUDA schedules by their source, in an emulator, and on a GPU where there is one."""

import itertools

import pytest
import tvm
import tvm_ffi
from tvm import topi
from tvm.target import Target

from farm.compiler.schedules import default_schedule, expert_schedules
from farm.compiler.tir.targets import pass_context
from tests.compiler.schedules.emulator import emulate
from tests.compiler.schedules.functions import FUNCTIONS, batch_matmul, conv, dense, quantized_dense, unary
from tests.compiler.schedules.running import arguments, assert_close, replay, run

H100 = Target({"kind": "cuda", "arch": "sm_90", "max_shared_memory_per_block": 232448}, host="llvm")
UNBINDABLE = ["recurrence", "nested", "without blocks", "running sum"]
ON_TENSOR_CORES = {
    "half dense": lambda: dense(70, 72, 168, "float16"),
    "half values": lambda: batch_matmul(1, 17, 40, 99, transposed=False, dtype="float16"),
    "half conv": lambda: conv(6, 16, 24, dtype="float16"),
    "signed bytes": lambda: quantized_dense(20, 40, 112, "int8"),
}
EXECUTED = (
    ON_TENSOR_CORES
    | {name: FUNCTIONS[name] for name in ("dense of primes", "conv", "attention", "layer norm", "max pool", "argmax")}
    | {"vector map": lambda: unary(topi.tanh, 1024, 130)}
)


def source(sch, target=H100):
    with target, pass_context():
        return tvm.tirx.build(sch.mod, target).imports[0].inspect_source("cuda")


def assert_right_when_emulated(sch, func, directory, **options):
    expected = run(func, "llvm")
    for outputs in emulate(replay(sch.trace, func).mod["main"], H100, arguments(func), directory, **options):
        assert_close(outputs, expected)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name not in UNBINDABLE and name not in EXECUTED])
@pytest.mark.slow
def test_the_default_lowers_to_a_kernel(name):
    func = FUNCTIONS[name]()
    assert "__global__" in source(replay(default_schedule(func, H100).trace, func))


@pytest.mark.parametrize("name", UNBINDABLE)
def test_a_function_that_would_run_on_the_host_is_refused(name):
    with pytest.raises(ValueError, match="binds no CUDA threads"):
        default_schedule(FUNCTIONS[name](), H100)


def test_a_function_with_its_own_threads_is_left_alone():
    bound = default_schedule(FUNCTIONS["softmax"](), H100).mod["main"]
    assert tvm_ffi.structural_equal(default_schedule(bound, H100).mod["main"], bound)


@pytest.mark.parametrize("name", EXECUTED)
@pytest.mark.slow
def test_the_generated_source_is_right(name, tmp_path):
    func = EXECUTED[name]()
    sch = default_schedule(func, H100)
    assert ("wmma_sync" in str(sch.trace)) == (name in ON_TENSOR_CORES)
    assert_right_when_emulated(sch, func, tmp_path)


def test_the_emulator_notices_a_missing_barrier(tmp_path):
    func = dense(32, 32, 96)
    with pytest.raises(AssertionError, match="Not equal"):
        assert_right_when_emulated(
            default_schedule(func, H100), func, tmp_path, edit=lambda text: text.replace("__syncthreads();", "", 1)
        )


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.slow
def test_a_large_matmul_is_fetched_ahead_in_whole_vectors(dtype):
    assert "cp_async_legacy_cg_16" in source(default_schedule(dense(2048, 3072, 768, dtype), H100))


def test_turing_gets_tensor_cores_but_no_asynchronous_copies():
    turing = Target({"kind": "cuda", "arch": "sm_75", "max_shared_memory_per_block": 49152}, host="llvm")
    sch = default_schedule(dense(2048, 3072, 768, "float16"), turing)
    assert "mma_sync" in source(sch, turing)
    assert "cp.async" not in source(sch, turing)


def assert_right_on_the_gpu(func, count):
    device = tvm.cuda()
    arch = "sm_" + device.compute_version.replace(".", "")
    target = Target({"kind": "cuda", "arch": arch, "max_shared_memory_per_block": 99 * 1024}, host="llvm")
    expected = run(func, "llvm")
    for sch in itertools.islice(expert_schedules(func, target), count):
        assert_close(run(sch.mod["main"], target, device), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", EXECUTED)
def test_the_default_is_right_on_the_gpu(name):
    assert_right_on_the_gpu(EXECUTED[name](), 1)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_large_tiles_are_right_on_the_gpu(dtype):
    assert_right_on_the_gpu(dense(2048, 1024, 160, dtype), 2)
