"""Tells a schedule family that is at fault from one that does not apply, and reports the first kind.

The next family still gives a right kernel, but it may be many times slower, which the user should hear of.
"""

import logging
import traceback
from pathlib import Path

from tvm import s_tir, tirx
from tvm.s_tir import Schedule, ScheduleError

from farm.compiler.schedules.alternatives import ScheduleFamily
from farm.compiler.schedules.stages import is_plain, stages
from farm.compiler.tir.dataflow import find

logger = logging.getLogger(__name__)

_reported: set[tuple[str, int | None]] = set()  # places in the code


def report_failure(family: ScheduleFamily, func: tirx.PrimFunc, rank: int, error: Exception) -> None:
    """Logs a warning for a fault, once for each line of the schedules that has one, and anything else at debug level.

    A family may decline a function by raising ScheduleError itself, and TVM may refuse one of its later options.
    """
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).is_relative_to(Path(__file__).parent)][-1]
    is_refusal = isinstance(error, ScheduleError) and (rank > 0 or own is frames[-1])
    if is_refusal or not _is_regular(func):
        logger.debug("%s does not apply at rank %d", family.__name__, rank, exc_info=error)
    elif (place := (own.filename, own.lineno)) not in _reported:
        _reported.add(place)
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        message = "farm: the schedule %r failed in %s, line %d, so a kernel may run slower than it could (%s)"
        logger.warning(message, family.__name__, Path(own.filename).name, own.lineno, cause)


def _is_regular(func: tirx.PrimFunc) -> bool:
    """Says whether a function has only plain stages of fixed sizes, which are what the families are written for."""
    is_fixed = all(isinstance(loop.extent, tirx.IntImm) for loop in find(func.body, tirx.For))
    has_stages = hasattr(func.body, "block") and len(find(func.body, s_tir.SBlock)) > 1
    return is_fixed and has_stages and all(map(is_plain, stages(Schedule(func))))
