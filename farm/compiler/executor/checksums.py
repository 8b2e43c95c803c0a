"""Computes checksums of weights, for where nothing cheaper shows whether they have changed."""

from collections.abc import Hashable
from functools import cache

import numpy as np
import torch

from farm.compiler.executor.memory import borrowed

_BLOCK_WORDS = {"cpu": 2**12, "cuda": 2**20}  # a CPU's factors stay in its cache, and a GPU needs few launches


def checksum(tensor: torch.Tensor) -> Hashable:
    """Returns a value that differs for different contents of the tensor's whole storage.

    Each block of 32-bit words is summed with random, odd 64-bit factors. So a change to one word always shows, and any
    other change to a block, an exchange included, is missed with a chance of at most one in 2**32.
    """
    empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    memory = empty.set_(borrowed(tensor).untyped_storage())
    factors = _factors(tensor.device)
    if tensor.is_cpu:
        whole = len(memory) - len(memory) % (4 * len(factors))
        data = np.from_dlpack(memory)
        blocks = data[:whole].view(np.uint32).reshape(-1, len(factors))
        return np.einsum("ij,j->i", blocks, factors.numpy()).tobytes(), data[whole:].tobytes()
    return tuple(block_sums(memory, factors).tolist())


def block_sums(memory: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """Returns the sum of each block of these bytes, and then the bytes after the last whole word, on any device."""
    whole = len(memory) - len(memory) % 4
    blocks = memory[:whole].view(torch.int32).split(len(factors))
    return torch.cat([*((block * factors[: len(block)]).sum()[None] for block in blocks), memory[whole:]])


@cache
def _factors(device: torch.device) -> torch.Tensor:
    size = _BLOCK_WORDS.get(device.type, _BLOCK_WORDS["cuda"])
    return torch.from_numpy(np.random.default_rng(0).integers(-(2**63), 2**63, size) | 1).to(device)
