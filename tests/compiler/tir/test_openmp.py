"""Tests that TVM's parallel loops run on torch's threads."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
import os, torch, tvm
from farm.compiler.tir.openmp import share_torch_threads

torch.set_num_threads(3)
x, y = torch.randn(300, 1000), torch.empty(300, 1000)
expected = x + 1
share_torch_threads(3)
source = tvm.te.placeholder(tuple(x.shape))
func = tvm.te.create_prim_func([source, tvm.te.compute(source.shape, lambda i, j: source[i, j] + 1, name="y")])
schedule = tvm.s_tir.Schedule(func)
schedule.parallel(schedule.get_loops("y")[0])
kernel = tvm.tirx.build(schedule.mod, "llvm")["main"]
for threads in (3, 5):
    before = len(os.listdir("/proc/self/task"))
    share_torch_threads(threads)
    kernel(x, y.zero_())
    print(len(os.listdir("/proc/self/task")) - before, y.numpy().tolist() == expected.tolist())
"""


def test_kernels_run_on_the_threads_that_torch_has():
    printed = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == ["0 True", "2 True"]
