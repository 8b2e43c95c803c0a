"""Tries the trace of the nearest tuned shape on a TVM function that has no winner.

A trace keeps its speed only while its tiles divide the new shape. So it is served only after it has agreed with the
default schedule, and beaten it, on this device.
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

_NEIGHBOURS = 3  # the nearest shapes to consider. Only the first whose trace applies and is right gets timed.
_ROUNDS = 5
_GIVE_UP_RATIO = 2.0  # timing stops early if the trace is this many times slower than the default


class NearestTrace(NamedTuple):
    """Holds a trace that was adapted to a new shape, its time there, and the winner that it came from."""

    candidate: Candidate
    microseconds: float
    source: PulledWinner


def try_nearest_trace(func: PrimFunc, winners: Iterable[PulledWinner], hardware: HardwareClass) -> NearestTrace | None:
    """Returns the nearest tuned shape's trace, adapted to `func`, or None if the default schedule should be used.

    It times both on the current device, with the threads that are already set.
    """
    family = workload_of(func, "", {})["family"]
    same_family = [winner for winner in winners if winner.workload["family"] == family and not winner.stock]
    same_family = [winner for winner in same_family if "trace" in winner.candidate]
    for source in sorted(same_family, key=lambda winner: _distance(func, winner))[:_NEIGHBOURS]:
        try:
            candidate = _adapted(func, source.candidate, hardware)
            microseconds = _time_if_faster(func, candidate, hardware)
        except Exception:  # TVM refuses a trace with any of several unrelated types
            logger.debug("the trace of %s does not carry over", source.workload["shape"], exc_info=True)
        else:
            return NearestTrace(candidate, microseconds, source) if microseconds else None
    return None


def _distance(func: PrimFunc, winner: PulledWinner) -> float:
    """Returns how far the winner's shapes are from the function's, as the sum of the log ratios of all extents."""
    tuned = from_definition(winner.workload["definition"])
    ours, theirs = ([size for param in each.params for size in Layout.of(param).shape] for each in (func, tuned))
    return sum(abs(math.log(max(a, 1) / max(b, 1))) for a, b in zip(ours, theirs, strict=True))


def _adapted(func: PrimFunc, candidate: Candidate, hardware: HardwareClass) -> Candidate:
    """Returns the counterpart, for this function, of another shape's candidate. Raises if there is none."""
    if not is_sampled(candidate):
        return _most_alike(func, candidate, hardware)
    if (schedule := DesignSpace(normalized(func), hardware, seed=0).adapt(candidate)) is None:
        raise ValueError("a postprocessor rejects it")
    return candidate_of(schedule)


def _most_alike(func: PrimFunc, candidate: Candidate, hardware: HardwareClass) -> Candidate:
    """Returns the function's own expert schedule that is most like `candidate`.

    An expert schedule has its shape's sizes written into it, so it cannot be refitted as a sampled one can.
    """
    wanted = _trace_features(candidate)

    def similarity(other: Candidate) -> float:
        features = _trace_features(other)
        return (features & wanted).total() / (features | wanted).total()

    return max(map(candidate_of, expert_schedules(normalized(func), target_for(hardware))), key=similarity)


def _trace_features(candidate: Candidate) -> Counter[tuple]:
    """Counts a trace's kinds of instruction, and their integer arguments.

    An argument's position is counted from the last, since the innermost factors of a split are the tile sizes.
    """
    features: Counter[tuple] = Counter([()])  # never empty, since a similarity divides by the total
    for kind, inputs, _, _ in candidate["trace"][0]:
        features[(kind,)] += 1
        features.update((kind, place, value) for place, value in enumerate(reversed(inputs)) if type(value) is int)
    return features


def _time_if_faster(func: PrimFunc, candidate: Candidate, hardware: HardwareClass) -> float | None:
    """Returns the candidate's time in microseconds, or None unless it clearly beats the default schedule.

    Raises if the outputs of the two differ, or if the default's are all zero or not finite.
    """
    flow, target, device = Dataflow(func), target_for(hardware), hardware.device
    if (default := candidate_of(default_schedule(normalized(func), target))) == candidate:
        return None
    inputs = {index: usable(tensor.to(device)) for index, tensor in next(random_inputs(flow)).items()}
    (run, actual), (run_default, expected) = (
        _first_run(BuiltFunction.from_trace(func, each, target), flow, inputs, device) for each in (candidate, default)
    )
    require_checkable(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        Expected(theirs, 2 * relative_tolerance(flow, theirs.dtype)).require(ours)  # twice, as both round
    timers = {"nearest": timer(device, run), "default": timer(device, run_default)}
    timings = time_interleaved(timers, until=lambda so_far: so_far.rounds >= _ROUNDS or _is_far_slower(so_far))
    nearest_time, default_time = map(median, timings.samples.values())
    return nearest_time if is_clearly_faster(nearest_time, than=default_time) else None


def _is_far_slower(timings: Timings) -> bool:
    return all(nearest > _GIVE_UP_RATIO * default for nearest, default in zip(*timings.samples.values(), strict=True))


def _first_run(
    built: BuiltFunction, flow: Dataflow, inputs: dict[int, torch.Tensor], device: str
) -> tuple[Callable[[], object], list[torch.Tensor]]:
    """Runs a kernel once on poisoned outputs. Returns a function that runs it again, and the outputs."""

    def argument(index: int) -> torch.Tensor:
        if index not in inputs:
            return poison(flow.layouts[index].empty(device))
        if index in built.packers:
            return built.packers[index](inputs[index])
        return inputs[index].clone() if index in flow.outputs else inputs[index]

    main, arguments = built.main, [argument(index) for index in range(len(flow.layouts))]
    main(*arguments)
    return lambda: main(*arguments), [arguments[index] for index in flow.outputs]
