"""Measures what `farm.apply` adds to the launch of a plain `@triton.jit` kernel, in microseconds of the host's time.

It needs no GPU: the kernel is compiled for an H100, and its launches stop at Triton's driver.
"""

import tempfile
import time
import timeit
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.runtime.driver import driver

import farm
from farm.hardware.classes import parse_class
from farm.runtime.folder import PulledSection, PulledWinner, write_folder
from farm.runtime.triton import serving, stock
from farm.runtime.triton.launch import Launch
from farm.runtime.triton.signatures import launch_digest
from farm.runtime.triton.toolchain import toolchain
from farm.tuners.triton.building import _offline

H100 = parse_class("cuda-h100-sm90")
ROUNDS, LAUNCHES = 40, 500
WINNERS = {
    "the program's own options": {"num_warps": 4, "num_stages": 3},
    "other warps": {"num_warps": 8, "num_stages": 3},
    "another tile": {"num_warps": 8, "num_stages": 3, "BLOCK": 512, "grid[0]": "n/BLOCK"},
}


@triton.jit
def scale(y, y_stride, x, x_stride, weight, weight_stride, bias, bias_stride, n, factor, offset, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + places, tl.load(x + places, mask=places < n) * factor, mask=places < n)


ARGUMENTS = (*(each for _ in range(4) for each in (torch.empty(32, 64), 64)), 2048, 1e-6, 0.0)
KEYWORDS = {"BLOCK": 1024, "num_warps": 4}


def launch_microseconds():
    def launch():
        scale[(2,)](*ARGUMENTS, **KEYWORDS)

    return min(timeit.repeat(launch, timer=time.process_time, number=LAUNCHES, repeat=ROUNDS)) / LAUNCHES * 1e6


def write_winner(folder, candidate):
    launch = Launch(scale, ARGUMENTS, KEYWORDS | {"grid": (2,), "warmup": False})
    workload = {"key": launch.key(), "tuner": "triton", "name": "scale", "shape": {}, "family": ""}
    workload["definition"] = {"name": "scale", "autotuned": False}
    winner = PulledWinner(workload, candidate, 1.0, check={"launches": [launch_digest(launch)]})
    return write_folder(folder, [PulledSection(H100, "triton", toolchain(H100), [winner])]).path


def main():
    serving._gpu_classes, serving.hardware_of = lambda: [H100], lambda launch: H100
    stock.is_capturing_graph = lambda launch: False
    with _offline(H100), tempfile.TemporaryDirectory() as scratch:
        driver.active.launcher_cls = lambda source, metadata: lambda *arguments: None
        driver.active.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 2**17},
            load_binary=lambda *_: (1, 2, 32, 0, 1024),
            unload_module=lambda _: None,
        )
        print(f"{launch_microseconds():5.1f}  stock")
        for number, (name, candidate) in enumerate(WINNERS.items()):
            farm.apply(write_winner(Path(scratch, str(number)), candidate), on_miss="error")
            print(f"{launch_microseconds():5.1f}  a winner with {name}")


if __name__ == "__main__":
    main()
