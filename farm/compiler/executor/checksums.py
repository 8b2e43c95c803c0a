"""Computes checksums of weights, for where nothing cheaper shows whether they have changed."""

from collections.abc import Hashable
from functools import cache
from typing import Any

import numpy as np
import torch
from tvm import s_tir, te

from farm.compiler.executor.code_cache import cached_function, machine_key
from farm.compiler.executor.gpu_checksums import gpu_checksums
from farm.compiler.executor.memory import borrowed
from farm.compiler.tir.build import ALIGNMENT, BuiltFunction
from farm.compiler.tir.openmp import share_torch_threads
from farm.compiler.tir.targets import runtime_threads, target_for
from farm.hardware.devices import device_class

_BLOCK_WORDS = 2**12  # so that the factors stay in the cache


def checksum(tensor: torch.Tensor) -> Hashable:
    """Returns a value that differs for different contents of the tensor's whole storage.

    On a CPU, each block of 32-bit words is summed with random, odd 64-bit factors. So a change to one word always
    shows, and any other change to a block, an exchange included, is missed with a chance of at most one in 2**32.
    """
    if not tensor.is_cpu:
        return gpu_checksums([tensor])[0]
    memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(borrowed(tensor).untyped_storage())
    factors = _factors()
    data, start = np.from_dlpack(memory), -memory.data_ptr() % ALIGNMENT
    count = max(len(data) - start, 0) // (4 * len(factors))
    stop, sums = start + count * 4 * len(factors), torch.empty(count, dtype=torch.uint64, device="cpu")
    if count:
        _cpu_kernel().main(data[start:stop].view(np.uint32).reshape(count, -1), factors, sums)
    return data[:start].tobytes(), np.from_dlpack(sums).tobytes(), data[stop:].tobytes()


@cache
def _factors() -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(-(2**63), 2**63, _BLOCK_WORDS) | 1).clone()  # aligned


@cache
def _cpu_kernel() -> BuiltFunction:
    """Builds the function that sums each block. On torch's threads it keeps up with memory, as NumPy does not."""
    hardware, size = device_class(torch.device("cpu"), runtime_threads), _BLOCK_WORDS
    target = target_for(hardware)

    def build() -> BuiltFunction:
        words = te.placeholder((te.var("blocks", "int64"), size), "uint32")
        factors, k = te.placeholder((size,), "int64"), te.reduce_axis((0, size))

        def total(block: Any) -> Any:  # unsigned, so that it may wrap around
            return te.sum(words[block, k].astype("uint64") * factors[k].astype("uint64"), axis=k)

        sums = te.compute(words.shape[:1], total, name="sums")
        schedule = s_tir.Schedule(te.create_prim_func([words, factors, sums]))
        blocks, inner = schedule.get_loops("sums")
        schedule.parallel(blocks)
        schedule.decompose_reduction("sums", inner)
        return BuiltFunction.from_scheduled((schedule.mod["main"], {}), target)

    share_torch_threads(hardware.threads)
    return cached_function(["checksum", machine_key(hardware, target)], build)
