"""Schedules a PrimFunc with hand-written schedules, which follow its structure and are sized to the target.

A schedule family is a function that transforms the loops of a whole PrimFunc. Where it has several good options, it
lists them, best first, and `alternatives` picks one by rank. Each rank gives one member of the family, and rank 0 is
the default schedule. The families in `cpu.FAMILIES` or `cuda.FAMILIES` are tried in order, and the first whose default
raises no exception is used. The first family of each list runs these passes:

1. It inlines the cheap element-wise stages. A stage is one TVM block, which computes a buffer (`stages`).
2. It rewrites each sum of products as a batched matmul (`contraction`).
3. It picks a tiling, which is the sizes of the pieces that the matmul is cut into (`cpu/tiles`, `cuda/tiles`), and
   builds those loops (`cpu/matmul`, `cuda/matmul`, `cuda/tensor_core`).
4. It schedules the remaining, memory-bound stages as maps, windows or groups of `rows` (`cpu/streaming`,
   `cuda/streaming`).

To add a schedule, open `cpu/__init__.py` or `cuda/__init__.py`. A new way to multiply, such as another tensor
instruction, is a `schedule_matmul` for step 3, as `cuda/tensor_core.py` shows. Anything else is a new family, listed
before the more general ones, that raises ScheduleError where it does not apply. After any other failure the next family
is used too, with a warning in the log (`failures`).

Every schedule carries a complete trace of stock instructions, so a stock database can store and replay it. The
schedules that MetaSchedule samples at random come from `design_space` instead.
"""

import itertools
from collections.abc import Iterator

import tvm_ffi
from tvm.s_tir import Schedule
from tvm.target import Target
from tvm.tirx import PrimFunc

from farm.compiler.schedules import cpu, cuda
from farm.compiler.schedules.alternatives import Alternatives, ScheduleFamily
from farm.compiler.schedules.failures import report_failure

__all__ = ["default_schedule", "expert_schedules"]


def default_schedule(func: PrimFunc, target: Target) -> Schedule:
    """Returns the schedule that is most likely to be fastest, without measuring any.

    Any valid function gets one on a CPU. On CUDA, it must bind its own threads or consist of blocks that TVM can bind,
    which rules out recurrences; otherwise this raises ValueError.
    """
    return next(expert_schedules(func, target))


def expert_schedules(func: PrimFunc, target: Target, first: int = 1, step: int = 1) -> Iterator[Schedule]:
    """Yields the default schedule, then the rest of its family, most promising first and without duplicates.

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
    """Yields the family's distinct schedules at those ranks. It skips a rank that fails, and stops if rank 0 does."""
    seen = set()
    for rank in ranks:
        sch, alternatives = Schedule(func, error_render_level="fast"), Alternatives(rank)
        try:
            family(sch, target, alternatives)
        except Exception as error:  # TVM refuses a transformation with any of several unrelated exception types.
            report_failure(family, func, rank, error)
            if rank == 0:
                return
        else:
            if (digest := tvm_ffi.structural_hash(sch.mod)) not in seen:
                seen.add(digest)
                yield sch
        if alternatives.exhausted:
            return
