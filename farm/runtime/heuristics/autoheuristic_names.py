"""Translates shapes and configs to and from the names that PyTorch's AutoHeuristic uses."""

import re
from collections.abc import Mapping
from typing import Any

from farm.canonical import Json
from farm.records.types import Candidate
from farm.runtime.heuristics.subjects import AUTOHEURISTIC, Subject, gemm_context, gemm_subject

# The most bytes of shared memory that a block may use, by compute capability. AutoHeuristic identifies a GPU by
# these two values.
SHARED_MEMORY = {
    (7, 0): 98304,
    (7, 5): 65536,
    (8, 0): 166912,
    (8, 6): 101376,
    (8, 7): 166912,
    (8, 9): 101376,
    (9, 0): 232448,
    (10, 0): 232448,
    (10, 3): 232448,
    (12, 0): 101376,
    (12, 1): 101376,
}
MM = gemm_subject("mm")  # the one operator for which Inductor has features of its own

_TRITON_CHOICE = (
    "type=triton_BLOCK-M={BLOCK_M}_BLOCK-K={BLOCK_K}_BLOCK-N={BLOCK_N}_numstages={num_stages}_numwarps={num_warps}"
)


def choice_name(subject: Subject, candidate: Candidate) -> str | None:
    """Returns AutoHeuristic's name for a candidate, or None for an Inductor template that it has no name for."""
    if subject.tuner == AUTOHEURISTIC:
        return str(candidate["choice"])
    if subject.tuner != "inductor":
        return csv_cell("_".join(f"{name.replace('_', '-')}={value}" for name, value in sorted(candidate.items())))
    if candidate["template"] == "aten":
        return f"extern_{subject.name}"
    return _TRITON_CHOICE.format(**candidate) if candidate["template"] == "triton" else None


def csv_cell(value: Any) -> str:
    """Formats a value for a log. AutoHeuristic quotes nothing, so commas and line breaks become semicolons."""
    return re.sub(r"[,\r\n]", ";", str(value))


def mm_features(gemm: Json) -> Json:
    """Returns the features that Inductor logs for a matrix product, in the order that it logs them."""
    context, dtype = gemm_context(gemm), f"torch.{gemm['dtype']}"
    features = {"m": gemm["m"], "k": gemm["k"], "n": gemm["n"], "mat1_dtype": dtype, "mat2_dtype": dtype}
    for number, strides in enumerate(gemm["strides"], 1):
        features |= {f"mat{number}_stride_{axis}": stride for axis, stride in enumerate(strides)}
    features |= {"mat1_iscontig": context["left"] == "contiguous", "mat2_iscontig": context["right"] == "contiguous"}
    return features | {"using_tf32": gemm["tf32"] if gemm["dtype"] == "float32" else "not_float_32"}


def mm_context(features: Mapping[str, Any]) -> Json:
    """Converts the features that Inductor logs for a matrix product to the context that a model takes."""
    strides = [[features[f"mat{number}_stride_{axis}"] for axis in (0, 1)] for number in (1, 2)]
    gemm = {name: int(features[name]) for name in "mnk"} | {"op": "mm", "strides": strides}
    dtype = str(features["mat1_dtype"]).removeprefix("torch.")
    return gemm_context(gemm | {"dtype": dtype, "tf32": features["using_tf32"] is True})
