"""Hand-written schedule families, chosen by the structure of a PrimFunc and sized to the target.

Every schedule carries a complete trace of stock instructions, so a stock database can store and replay it.
"""

import itertools
import logging
from collections.abc import Iterator

import tvm_ffi
from tvm.s_tir import Schedule
from tvm.target import Target
from tvm.tirx import PrimFunc

from farm.compiler.schedules import cpu, cuda
from farm.compiler.schedules.alternatives import Alternatives, ScheduleFamily

__all__ = ["default_schedule", "expert_schedules"]

logger = logging.getLogger(__name__)


def default_schedule(func: PrimFunc, target: Target) -> Schedule:
    """The best guess without a measurement.

    Any valid function gets one on a CPU. On CUDA, it must bind its own threads or consist of blocks that
    TVM can bind, which rules out recurrences; otherwise this raises ValueError.
    """
    return next(expert_schedules(func, target))


def expert_schedules(func: PrimFunc, target: Target, first: int = 1, step: int = 1) -> Iterator[Schedule]:
    """The default schedule, then the rest of its family, most promising first and without duplicates.

    Several callers can split the rest: each takes every `step`th rank from its `first`.
    """
    for family in cuda.FAMILIES if target.kind.name == "cuda" else cpu.FAMILIES:
        members = _members(family, func, target, itertools.chain([0], itertools.count(first, step)))
        if (default := next(members, None)) is not None:
            yield default
            yield from members
            return
    raise ValueError("the function binds no CUDA threads, and its blocks are not ones that TVM can bind to any")


def _members(family: ScheduleFamily, func: PrimFunc, target: Target, ranks: Iterator[int]) -> Iterator[Schedule]:
    seen = set()
    for rank in ranks:
        sch, alternatives = Schedule(func, error_render_level="fast"), Alternatives(rank)
        try:
            family(sch, target, alternatives)
        except Exception:  # TVM refuses a transformation with any of several unrelated exception types.
            logger.debug("%s does not apply at rank %d", family.__name__, rank, exc_info=True)
            if rank == 0:
                return
        else:
            if (digest := tvm_ffi.structural_hash(sch.mod)) not in seen:
                seen.add(digest)
                yield sch
        if alternatives.exhausted:
            return
