"""Stops a compilation as soon as its result is known to be of no use, since the last stages take most of the time."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.errors import OutOfResources

_REGISTERS, _THREADS_PER_WARP = 256, 32
_TILE = re.compile(r"tensor<((?:\d+x)+)(?:bf|f|i)(\d+)")  # extents and element bits, in Triton's IR


@contextmanager
def early_limits(shared_memory: int, registers: bool) -> Iterator[None]:
    """Makes compilations in the block raise OutOfResources before ptxas runs, if they exceed `shared_memory` bytes.

    With `registers`, it also refuses a tile that alone would fill them, which takes minutes to compile and then spills.
    It patches the backend, because Triton's own hook into these stages would change the cache key.
    """
    if (lower := getattr(CUDABackend, "make_llir", None)) is None:
        yield  # in a Triton without this stage, the limit is found on the finished binary
        return

    def make_llir(backend: Any, module: Any, metadata: dict[str, Any], options: Any, *rest: Any) -> Any:
        if registers and (needed := _registers_of_largest_tile(str(module), options)) >= _REGISTERS:
            raise OutOfResources(needed, _REGISTERS - 1, "registers for one tile")
        lowered = lower(backend, module, metadata, options, *rest)
        if metadata["shared"] > shared_memory:
            raise OutOfResources(metadata["shared"], shared_memory, "shared memory")
        return lowered

    CUDABackend.make_llir = make_llir
    try:
        yield
    finally:
        CUDABackend.make_llir = lower


def _registers_of_largest_tile(program: str, options: Any) -> int:
    """Returns the registers that each thread needs for the largest tile in the IR.

    It counts data, and not the integer offsets and masks that the compiler folds away.
    """
    tiles = {(extents, int(bits)) for extents, bits in _TILE.findall(re.sub(r"xi(1|32|64)\b", "", program))}
    most_bits = max((math.prod(map(int, extents[:-1].split("x"))) * bits for extents, bits in tiles), default=0)
    return most_bits // (32 * _THREADS_PER_WARP * options.num_warps * options.num_ctas)
