"""Compares a compiled graph with PyTorch on its first input, where no campaign has checked it as a whole."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from farm.compiler.graph.trace import GraphRunner
from farm.measure.interleaved import Timings, time_interleaved

_MIN_ROUNDS, _MAX_ROUNDS, _ENOUGH_SECONDS = 3, 7, 0.5


def disagreement(actual: Sequence[Any], expected: Sequence[Any]) -> str | None:
    """Describes the first output that differs from PyTorch's, or returns None.

    It is there to catch a kernel that is plainly wrong, so it is loose enough for a deep model's rounding. Of outputs
    that are not floats, it compares only the shape and dtype.
    """
    pairs = [(a, b) for a, b in zip(actual, expected, strict=True) if isinstance(b, torch.Tensor) and b.numel()]
    coarse = any(b.is_cuda or (b.is_floating_point() and b.element_size() < 4) for _, b in pairs)  # TF32, or half
    for number, (a, b) in enumerate(pairs):
        if a.shape != b.shape or a.dtype != b.dtype:
            return f"output {number} is {a.dtype} {list(a.shape)}, not {b.dtype} {list(b.shape)}"
        if b.is_floating_point():
            scale = b.nan_to_num(0, 0, 0).abs().float().mean().item()
            tolerance = 0.05 if coarse else 2e-3
            right = torch.isclose(a, b, rtol=tolerance, atol=tolerance * scale + 1e-6, equal_nan=True)
            # Rounding may tip a few elements over a threshold.
            if (share := 1 - right.sum().item() / b.numel()) > 0.01:
                return f"{share:.0%} of output {number} differs"
    return None


def quick_benchmark(
    runners: Sequence[GraphRunner], inputs: Sequence[torch.Tensor], device: torch.device
) -> list[float]:
    """Returns each runner's best time in a few interleaved calls, in microseconds."""

    def sample(runner: GraphRunner) -> float:
        before = _now(device)
        runner(inputs)
        return (_now(device) - before) * 1e6

    def is_enough(timings: Timings) -> bool:
        return timings.rounds >= (_MIN_ROUNDS if timings.seconds > _ENOUGH_SECONDS else _MAX_ROUNDS)

    timers = {str(number): partial(sample, runner) for number, runner in enumerate(runners)}
    return [min(samples) for samples in time_interleaved(timers, until=is_enough).samples.values()]


def _now(device: torch.device) -> float:
    """Returns the time in seconds, once the device has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
