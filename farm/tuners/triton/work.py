"""Computes a kernel's flops and bytes from its entry's formulas, which give its winner a share of the roofline."""

import math
import statistics
from collections.abc import Sequence

import torch

from farm.canonical import Json
from farm.errors import InputError
from farm.records.types import Work
from farm.runtime.capture.saving import size_of
from farm.runtime.triton.launch import Launch
from farm.runtime.triton.tensors import launch_tensors
from farm.tuners.space import Expression

WeightedLaunch = tuple[Launch, Json, float]  # a launch, the numbers that a formula may name, and its weight


def work_of(formulas: Json, launches: Sequence[WeightedLaunch], device: str) -> Work:
    """Returns the launches' mean work, weighted as their time is. With no formula for bytes, each tensor moves once."""
    weights = [weight for _, _, weight in launches]
    flops = [_evaluated("flops", formulas, numbers, 0) for _, numbers, _ in launches]
    sizes = [_evaluated("bytes", formulas, numbers, size_of(launch)) for launch, numbers, _ in launches]
    return {
        "flops": round(statistics.fmean(flops, weights)),
        "bytes": round(statistics.fmean(sizes, weights)),
        "dtype": _arithmetic_dtype(launches[0][0], device),
    }


def _evaluated(key: str, formulas: Json, numbers: Json, default: int) -> float:
    if formulas[key] is None:
        return default
    try:
        formula = Expression(formulas[key])
        formula.check_names(numbers)
        value = formula.value(numbers)
    except (ValueError, ZeroDivisionError) as error:
        raise InputError(f"work.{key}: {error}") from None
    if type(value) not in (int, float) or not 0 <= value < math.ldexp(1, 63):
        raise InputError(f"work.{key}: {formulas[key]!r} is {value!r}, which is no count")
    return value


def _arithmetic_dtype(launch: Launch, device: str) -> str:
    """Returns the dtype whose peak rate applies, which follows from the launch's first tensor.

    Tensor cores take 8-bit floats at the rate of 8-bit integers.
    """
    tensors = launch_tensors(launch)
    dtype = tensors[0].dtype if tensors else torch.float32
    if dtype == torch.float32 and device == "cuda" and launch.mentions("dot"):
        return "tfloat32"
    return "int8" if dtype.itemsize == 1 else str(dtype).removeprefix("torch.")
