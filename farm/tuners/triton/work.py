"""A kernel's arithmetic and traffic, from the formulas in its entry. They give its winner a share of the roofline."""

import math
import statistics
from collections.abc import Sequence

import torch

from farm.canonical import Json
from farm.errors import InputError
from farm.records.types import Work
from farm.runtime.capture.arguments import tensors_in
from farm.runtime.capture.saving import size_of
from farm.runtime.triton.launch import Launch
from farm.tuners.space import Expression

Sample = tuple[Launch, Json, float]  # with the numbers that a formula may name, and its weight


def work_of(formulas: Json, samples: Sequence[Sample], device: str) -> Work:
    """The weighted mean, as its time is. With no formula for bytes, each tensor argument moves once."""
    weights = [weight for _, _, weight in samples]
    flops = [_evaluated("flops", formulas, numbers, 0) for _, numbers, _ in samples]
    sizes = [_evaluated("bytes", formulas, numbers, size_of(launch)) for launch, numbers, _ in samples]
    return {
        "flops": round(statistics.fmean(flops, weights)),
        "bytes": round(statistics.fmean(sizes, weights)),
        "dtype": _arithmetic(samples[0][0], device),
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


def _arithmetic(launch: Launch, device: str) -> str:
    """That of its first tensor. Tensor cores take 8-bit floats at the rate of 8-bit integers."""
    first = next(tensors_in([*launch.named.values()]), None)
    dtype = torch.float32 if first is None else first.dtype
    if dtype == torch.float32 and device == "cuda" and launch.mentions("dot"):
        return "tfloat32"
    return "int8" if dtype.itemsize == 1 else str(dtype).removeprefix("torch.")
