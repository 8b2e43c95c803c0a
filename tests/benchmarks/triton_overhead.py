"""What `farm.apply` adds to start-up and to each launch. It needs no GPU: the launches stop at the jit function."""

import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"
sys.path.insert(0, str(Path(__file__).parents[2] / "jobs"))

import torch
from kernels import matmul_kernel

import farm
from farm.hardware.classes import INTERPRETER
from farm.runtime.folder import PulledWinner, Section, write_folder
from farm.runtime.triton.launch import Launch
from farm.runtime.triton.toolchain import toolchain

START_UP = """
import sys, time
began = time.process_time()
import farm
farm.apply(sys.argv[1])
print(time.process_time() - began)
"""


def launch_microseconds(arguments):
    def launch():
        matmul_kernel.run(*arguments, grid=(1,), warmup=True)

    launch()
    return min(timeit.repeat(launch, timer=time.process_time, number=5000, repeat=7)) / 5000 * 1e6


def main(folder):
    tensors = [torch.empty(64, 64) for _ in range(3)]
    tuned, missed = (*tensors, 64, 64, 64), (*tensors, 32, 64, 64)
    launch = Launch(matmul_kernel, tuned, {})
    workload = {"key": launch.key(), "tuner": "triton", "name": "matmul", "shape": {}, "family": "", "definition": {}}
    winners = [PulledWinner(workload, launch.stock()[0], 1.0)]
    write_folder(folder, [Section(INTERPRETER, "triton", toolchain(INTERPRETER), winners)])
    start_up = min(float(subprocess.check_output([sys.executable, "-c", START_UP, folder])) for _ in range(3))

    matmul_kernel.do_bench = lambda call, quantiles: [0.0] * 3
    stock = launch_microseconds(tuned)
    warnings.simplefilter("ignore", farm.MissWarning)
    farm.apply(folder)
    launches = {"stock_us": stock, "winner_us": launch_microseconds(tuned), "miss_us": launch_microseconds(missed)}
    print(json.dumps({name: round(value, 3) for name, value in ({"apply_seconds": start_up} | launches).items()}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch) / "winners")
