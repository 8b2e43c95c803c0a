"""Collects the outputs of a run, and compares them with the expected ones."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from farm.canonical import Json
from farm.measure.outcomes import UncheckableError, WrongResultError
from farm.measure.outputs import Expected, require_checkable, tolerance
from farm.measure.spread import SPREAD_RUNS, ExpectedWithinSpread, Spread, spread_of
from farm.runtime.triton.tensors import bits

Outputs = dict[str, torch.Tensor]
Spreads = dict[str, Spread]  # of the outputs that vary from run to run

_OPAQUE = (torch.bool, torch.uint16, torch.uint32, torch.uint64, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)


@dataclass
class ObservedOutputs:
    """Holds what one config gave for one case, which is its vote."""

    outputs: Outputs
    uncheckable: str | None = None  # why no config could be checked against these outputs
    poisoned: list[str] = field(default_factory=list)  # arguments of a captured launch that it only writes
    unfinished: list[str] = field(default_factory=list)  # those of them that it writes only in part
    needs_reset: bool = False  # it is right only when the autotuner resets its arguments, as on a first call
    spread: Spreads = field(default_factory=dict)


class ExpectedOutputs:
    """Holds the outputs that a run must match. `precision` is what `precision_of` returned."""

    def __init__(self, outputs: Outputs, precision: Json, spread: Spreads | None = None) -> None:
        self._outputs, self._precision, self._spread = outputs, precision, spread or {}
        self._expected: dict[tuple[str, torch.dtype], Expected] = {}

    def allowing(self, spread: Spreads) -> "ExpectedOutputs":
        """Returns these outputs, with room for a kernel that varies so far."""
        widest = widest_spreads(self._spread, spread)
        return self if widest == self._spread else ExpectedOutputs(self._outputs, self._precision, widest)

    def mismatch(self, actual: Outputs) -> str | None:
        """Describes the first difference, or returns None if there is none."""
        if missing := self._outputs.keys() - actual.keys():
            return f"it does not produce {min(missing)}"
        if extra := actual.keys() - self._outputs.keys():
            return f"it also produces {min(extra)}"
        problems = (self._expectation(name, tensor.dtype).mismatch(tensor) for name, tensor in actual.items())
        return next(filter(None, problems), None)

    def require(self, actual: Outputs, when: str = "") -> None:
        """Raises WrongResultError on a mismatch, with `when` before the message."""
        if problem := self.mismatch(actual):
            raise WrongResultError(f"{when}{problem}")

    def _expectation(self, name: str, dtype: torch.dtype) -> Expected:
        if (name, dtype) not in self._expected:
            value, precision = self._outputs[name], self._precision
            usual = max(tolerance(kind, precision["reduction"], precision["epsilon"]) for kind in (dtype, value.dtype))
            # The expected value is rounded to the output's narrow dtype, so that tiny values underflow alike in both.
            if dtype.is_floating_point and torch.finfo(dtype).tiny > 1e-30:
                value = value.to(dtype) if value.is_floating_point() and dtype.itemsize > 1 else value
            spread = self._spread.get(name, Spread())
            self._expected[name, dtype] = ExpectedWithinSpread(value, precision["tolerance"] or usual, spread, name)
        return self._expected[name, dtype]


def difference(expected: Outputs, actual: Outputs, precision: Json, spread: Spreads) -> str | None:
    """Does what `ExpectedOutputs.mismatch` does, for outputs that are compared only once.

    Working out tolerances is slow, and two runs of one config are mostly equal bit for bit.
    """
    if expected.keys() == actual.keys() and all(_are_identical(expected[name], actual[name]) for name in expected):
        return None
    return ExpectedOutputs(expected, precision, spread).mismatch(actual)


def _are_identical(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(bits(one), bits(other))


def measure_spread(first: Outputs, run: Callable[[int], Outputs], precision: Json) -> Spreads:
    """Calls `run` with the indices of a few more runs, if the kernel has atomics, and returns how far they vary.

    Raises WrongResultError if that is more than rounding explains.
    """
    spread: Spreads = {}
    for index in range(1, SPREAD_RUNS + 1) if precision.get("varies") else ():
        again = run(index)
        for name in first.keys() & again.keys():
            usual = tolerance(first[name].dtype, precision["reduction"], precision["epsilon"])
            found = spread_of(first[name], [again[name]], usual, precision["written_epsilon"], name)
            spread = widest_spreads(spread, {name: found})
    return spread


def widest_spreads(one: Spreads, other: Spreads) -> Spreads:
    return {name: Spread.widest(each[name] for each in (one, other) if name in each) for name in {*one, *other}}


def outputs_of(returned: Any, name: str = "the result") -> Outputs:
    """Returns copies of the tensors and numbers in a function's return value, named by their place in it."""
    if isinstance(returned, torch.Tensor):
        return {name: comparable(returned.detach()).clone()}
    if isinstance(returned, bool | int | float | numpy.ndarray | numpy.generic):
        return {name: comparable(torch.tensor(returned))}
    if dataclasses.is_dataclass(returned):
        returned = vars(returned)
    if isinstance(returned, tuple | list) and len(returned) == 1:
        return outputs_of(returned[0], name)
    items = enumerate(returned) if isinstance(returned, tuple | list) else ()
    items = returned.items() if isinstance(returned, Mapping) else items  # type: ignore[assignment]
    return {key: tensor for index, item in items for key, tensor in outputs_of(item, f"{name}[{index!r}]").items()}


def why_uncheckable(tensors: Iterable[torch.Tensor]) -> str | None:
    """Says why these outputs could not tell a right config from a wrong one, or returns None if they can."""
    try:
        require_checkable(tensors)
    except UncheckableError as error:
        return str(error)
    return None


def comparable(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor, or its bits if torch can do no arithmetic on its dtype. Those must be equal bit for bit.

    Booleans are returned as bits too, since as bytes they can hold a poison that is neither true nor false.
    """
    return bits(tensor) if tensor.dtype in _OPAQUE else tensor
