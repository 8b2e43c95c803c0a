"""Measures what `farm.apply` adds to start-up and to each launch.

It needs no GPU, since the launches stop at the jit function.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1] / "jobs"))

import torch
from kernels import matmul_kernel

import farm
from farm.hardware.classes import INTERPRETER
from farm.runtime.folder import PulledSection, PulledWinner, write_folder
from farm.runtime.triton.launch import Launch
from farm.runtime.triton.toolchain import toolchain

WINNERS, ROUNDS, LAUNCHES = 5000, 40, 1000
START_UP = """
import sys, time
began = time.perf_counter()
import farm
farm.apply(sys.argv[1])
print(time.perf_counter() - began)
"""


def arguments(m):
    return (*(torch.empty(64, 64) for _ in range(3)), m, 64, 64)


def launch_microseconds(m):
    """Returns the mean CPU time of a launch with this m."""
    given = arguments(m)

    def launch():
        matmul_kernel.run(*given, grid=(1,), warmup=True)

    launch()
    return timeit.timeit(launch, timer=time.process_time, number=LAUNCHES) / LAUNCHES * 1e6


def write_winners(folder):
    """Writes a pulled folder with a winner for each m from 64 upwards, so that m = 32 is a miss."""
    winners = []
    for m in range(64, 64 + WINNERS):
        launch = Launch(matmul_kernel, arguments(m), {})
        workload = {"key": launch.key(), "tuner": "triton", "name": "matmul", "shape": {"m": m}}
        winners.append(PulledWinner(workload | {"family": "", "definition": {}}, launch.stock()[0], 1.0))
    write_folder(folder, [PulledSection(INTERPRETER, "triton", toolchain(INTERPRETER), winners)])


def main(folder):
    write_winners(folder)
    start_up = min(float(subprocess.check_output([sys.executable, "-c", START_UP, folder])) for _ in range(5))

    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    matmul_kernel.do_bench = lambda call, quantiles: [0.0] * 3
    warnings.simplefilter("ignore", farm.MissWarning)
    # A fork from before `apply` stays stock. The two take turns on one core, so that noise affects both alike.
    with ProcessPoolExecutor(1, get_context("fork")) as stock:
        stock.submit(launch_microseconds, 64).result()
        began = time.perf_counter()
        farm.apply(folder)
        matmul_kernel.run(*arguments(64), grid=(1,), warmup=True)
        first_launch = time.perf_counter() - began
        rounds = [
            (stock.submit(launch_microseconds, 64).result(), launch_microseconds(64), launch_microseconds(32))
            for _ in range(ROUNDS)
        ]
    result = {"winners": WINNERS, "apply_seconds": start_up, "apply_and_first_launch_seconds": first_launch}
    result |= zip(("stock_us", "winner_us", "miss_us"), map(min, zip(*rounds, strict=True)), strict=True)
    print(json.dumps({name: round(value, 3) for name, value in result.items()}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch) / "winners")
