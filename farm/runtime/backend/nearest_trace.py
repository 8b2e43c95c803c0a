"""For a TVM function with no winner: the nearest tuned shape's trace, if it is right and beats the default schedule.

A trace keeps its speed only while its tiles divide the new shape, so it is never served unmeasured.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable
from statistics import median
from typing import NamedTuple

import torch
from tvm.tirx import PrimFunc

from farm.compiler.schedules import default_schedule, expert_schedules
from farm.compiler.schedules.design_space import DesignSpace, is_sampled
from farm.compiler.tir.build import BuiltFunction, Layout, usable
from farm.compiler.tir.checking import random_inputs, relative_tolerance
from farm.compiler.tir.dataflow import Dataflow
from farm.compiler.tir.targets import target_for
from farm.compiler.tir.traces import candidate_of
from farm.compiler.tir.workloads import from_definition, normalized, workload_of
from farm.hardware.classes import HardwareClass
from farm.measure.interleaved import Timings, time_interleaved
from farm.measure.outputs import Expected, poison, require_checkable
from farm.measure.ranking import is_clearly_faster
from farm.measure.timers import timer
from farm.records.types import Candidate
from farm.runtime.folder import PulledWinner

logger = logging.getLogger(__name__)

_NEIGHBOURS = 3  # of which the first whose trace applies is measured
_ROUNDS, _HOPELESS = 5, 2.0


class Borrowed(NamedTuple):
    candidate: Candidate
    microseconds: float
    lender: PulledWinner


def borrow_trace(func: PrimFunc, winners: Iterable[PulledWinner], hardware: HardwareClass) -> Borrowed | None:
    """None means the default schedule. It runs on the current device, with the threads that are already set."""
    family = workload_of(func, "", {})["family"]
    relatives = [winner for winner in winners if winner.workload["family"] == family and not winner.stock]
    for lender in sorted(relatives, key=lambda winner: _distance(func, winner))[:_NEIGHBOURS]:
        try:
            candidate = _adapted(func, lender.candidate, hardware)
            microseconds = _time_if_faster(func, candidate, hardware)
        except Exception:  # TVM refuses a trace with any of several unrelated types
            logger.debug("the trace of %s does not carry over", lender.workload["shape"], exc_info=True)
        else:
            return Borrowed(candidate, microseconds, lender) if microseconds else None
    return None


def _distance(func: PrimFunc, winner: PulledWinner) -> float:
    tuned = from_definition(winner.workload["definition"])
    ours, theirs = ([size for param in each.params for size in Layout.of(param).shape] for each in (func, tuned))
    return sum(abs(math.log(max(a, 1) / max(b, 1))) for a, b in zip(ours, theirs, strict=True))


def _adapted(func: PrimFunc, candidate: Candidate, hardware: HardwareClass) -> Candidate:
    if not is_sampled(candidate):
        return _most_alike(func, candidate, hardware)
    if (schedule := DesignSpace(normalized(func), hardware, seed=0).adapt(candidate)) is None:
        raise ValueError("a postprocessor rejects it")
    return candidate_of(schedule)


def _most_alike(func: PrimFunc, candidate: Candidate, hardware: HardwareClass) -> Candidate:
    """An expert schedule has its shape's sizes written into it, so this shape's own family supplies its counterpart."""
    wanted = _steps(candidate)
    family = map(candidate_of, expert_schedules(normalized(func), target_for(hardware)))
    return max(family, key=lambda member: (_steps(member) & wanted).total() / (_steps(member) | wanted).total())


def _steps(candidate: Candidate) -> Counter[tuple]:
    """Its kinds of instruction, and each constant by its place from the innermost, which is where tiles are."""
    steps: Counter[tuple] = Counter([()])
    for kind, inputs, _, _ in candidate["trace"][0]:
        steps[(kind,)] += 1
        steps.update((kind, place, value) for place, value in enumerate(reversed(inputs)) if type(value) is int)
    return steps


def _time_if_faster(func: PrimFunc, candidate: Candidate, hardware: HardwareClass) -> float | None:
    """Raises if its outputs differ from the default schedule's, or if those show nothing."""
    flow, target, device = Dataflow(func), target_for(hardware), hardware.device
    if (default := candidate_of(default_schedule(normalized(func), target))) == candidate:
        return None
    inputs = {index: usable(tensor.to(device)) for index, tensor in next(random_inputs(flow)).items()}
    (run, actual), (run_default, expected) = (
        _first_run(BuiltFunction.from_trace(func, each, target), flow, inputs, device) for each in (candidate, default)
    )
    require_checkable(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        Expected(theirs, 2 * relative_tolerance(flow, theirs.dtype, device)).require(ours)  # both are rounded
    timers = {"nearest": timer(device, run), "default": timer(device, run_default)}
    timings = time_interleaved(timers, until=lambda so_far: so_far.rounds >= _ROUNDS or _is_hopeless(so_far))
    nearest, stock = map(median, timings.samples.values())
    return nearest if is_clearly_faster(nearest, than=stock) else None


def _is_hopeless(timings: Timings) -> bool:
    return all(nearest > _HOPELESS * stock for nearest, stock in zip(*timings.samples.values(), strict=True))


def _first_run(
    built: BuiltFunction, flow: Dataflow, inputs: dict[int, torch.Tensor], device: str
) -> tuple[Callable[[], object], list[torch.Tensor]]:
    def argument(index: int) -> torch.Tensor:
        if index not in inputs:
            return poison(flow.layouts[index].empty(device))
        if index in built.packers:
            return built.packers[index](inputs[index])
        return inputs[index].clone() if index in flow.outputs else inputs[index]

    main, arguments = built.main, [argument(index) for index in range(len(flow.layouts))]
    main(*arguments)
    return lambda: main(*arguments), [arguments[index] for index in flow.outputs]
