"""Says which of MetaSchedule's tile sizes can be fast. Most spill registers or idle lanes, and build slowly too."""

import math
import random
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from farm.hardware.classes import HardwareClass

Key = TypeVar("Key")
LoopFactors = list[int]  # the extents that one loop is split into, outermost first

_DRAWS = 400
_LARGEST_INNERMOST, _MAX_FRAGMENTS = 64, 4
_VECTORS = {"avx512": (16, 32), "avx2": (8, 16), "neon": (4, 32), "base": (4, 16)}  # lanes, registers


@dataclass(frozen=True)
class TilePrior:
    """Judges and draws the factors of a sketch's tiled loops, for one class of hardware."""

    hardware: HardwareClass
    is_tensorized: bool = False  # whether the factors count calls of a tensor intrinsic, and not single elements

    def draw(self, tiles: dict[Key, LoopFactors], generator: random.Random) -> dict[Key, LoopFactors]:
        """Returns random factors for the same loops, which the prior allows.

        If none turn up, the result is empty, which leaves the decisions to TVM.
        """
        for _ in range(_DRAWS if tiles else 0):
            drawn = {key: _factoring(math.prod(tile), len(tile), generator) for key, tile in tiles.items()}
            if self.allows(list(drawn.values())):
                return drawn
        return {}

    def allows(self, tiles: list[LoopFactors]) -> bool:
        largest = _MAX_FRAGMENTS if self.is_tensorized and self.hardware.kind == "cuda" else _LARGEST_INNERMOST
        if any(tile[-1] > largest for tile in tiles):
            return False
        return self._suits_gpu(tiles) if self.hardware.kind == "cuda" else self._suits_cpu(tiles)

    def _suits_cpu(self, tiles: list[LoopFactors]) -> bool:
        """Says whether the accumulators fill whole vectors, fit in the registers, and are not too few.

        A spatial loop has four factors, and the last ones make the tile of accumulators.
        """
        spatial = [tile for tile in tiles if len(tile) == 4 and math.prod(tile) > 1]
        if not spatial:
            return True
        lanes, registers = _VECTORS[self.hardware.features[0]]
        lanes = 1 if self.is_tensorized else lanes
        fills_lanes = math.prod(spatial[-1]) % lanes != 0 or spatial[-1][-1] % lanes == 0
        smallest = min(4 * lanes, _product(spatial, 0, 4) // 16)
        return fills_lanes and smallest <= _product(spatial, 3, 4) <= lanes * registers

    def _suits_gpu(self, tiles: list[LoopFactors]) -> bool:
        """Says whether a thread block has a sound number of threads, of outputs for each, and of staged terms.

        A spatial loop has five factors: blocks, virtual threads (or blocks again), threads (or warps), and two for the
        work of each. A reduction has three, and the last two are staged in shared memory.
        """
        spatial, reduced = ([tile for tile in tiles if len(tile) == parts] for parts in (5, 3))
        if not spatial:
            return True
        workers, per_worker, staged = _product(spatial, 2, 3), _product(spatial, 3, 5), _product(reduced, 1, 3)
        if self.is_tensorized:
            return min(4, _product(spatial, 0, 5) // 16) <= workers <= 16 and per_worker <= 16 and staged <= 4
        virtual = _product(spatial, 1, 2)
        return 32 <= workers <= 512 and virtual <= 8 and virtual * per_worker <= 64 and staged <= 64


def _product(tiles: list[LoopFactors], start: int, end: int) -> int:
    """Multiplies together the factors from `start` up to `end` of all the loops."""
    return math.prod(factor for tile in tiles for factor in tile[start:end])


def _factoring(extent: int, parts: int, generator: random.Random) -> LoopFactors:
    """Splits `extent` into that many random factors."""
    # Uneven odds reach lopsided factorings, which large extents need.
    factors, odds = [1] * parts, [generator.random() ** 2 + 1e-9 for _ in range(parts)]
    primes = _primes(extent)
    for prime, part in zip(primes, generator.choices(range(parts), odds, k=len(primes)), strict=True):
        factors[part] *= prime
    return factors


@cache
def _primes(number: int) -> tuple[int, ...]:
    """Returns the prime factors of a number, with repeats."""
    if number < 2:
        return ()
    prime = next((divisor for divisor in range(2, math.isqrt(number) + 1) if number % divisor == 0), number)
    return (prime, *_primes(number // prime))
