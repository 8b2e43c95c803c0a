"""Converts between schedules and candidates. A candidate is a MetaSchedule trace, in the JSON of TVM's database."""

import json
from typing import Any

from tvm.s_tir import Schedule, Trace
from tvm.target import Target
from tvm.tirx import FloatImm, IntImm, PrimFunc

from farm.compiler.tir.intrinsics import register_intrinsics
from farm.compiler.tir.workloads import compact_json, normalized, require_inert
from farm.records.types import Candidate


def candidate_of(sch: Schedule) -> Candidate:
    return {"trace": _plain(sch.trace.as_json())}


def replay(func: PrimFunc, candidate: Candidate, target: Target) -> Schedule:
    """Applies the candidate's trace to the function. If it does not apply, TVM raises an error of any type."""
    instructions, decisions = checked_trace(candidate["trace"])
    if intrinsics := [attributes[0] for kind, _, attributes, _ in instructions if kind == "Tensorize"]:
        register_intrinsics(target, intrinsics)
    sch = Schedule(normalized(func), error_render_level="fast")
    Trace.apply_json_to_schedule([instructions, decisions], sch)
    return sch


def checked_trace(trace: Any) -> list:
    """Returns the trace after checking its structure, which TVM does not do, and that it uses nothing forbidden."""
    match trace:
        case [list(instructions), list(decisions)] if all(_is_row(row, 4, str) for row in instructions):
            if not all(_is_row(row, 2, int) and 0 <= row[0] < len(instructions) for row in decisions):
                raise ValueError("the trace has a decision for no instruction")
            require_inert(json.dumps(instructions))
            return [instructions, decisions]
    raise ValueError("the trace is not [instructions, decisions]")


def _is_row(row: Any, length: int, first: type) -> bool:
    return isinstance(row, list) and len(row) == length and isinstance(row[0], first)


def _plain(value: Any) -> Any:
    """Converts TVM's objects in a trace to plain JSON, and compacts any JSON text among them."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, IntImm | FloatImm):
        return value.value
    if isinstance(value, str):
        return compact_json(value) if value.startswith("{") else str(value)
    return value
