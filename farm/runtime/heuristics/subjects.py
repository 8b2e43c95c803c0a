"""Maps a workload to its subject, the kernel that a heuristic is for, and its context, the shape that a model sees.

Training and serving both use these functions, so that they describe a workload alike.
"""

from typing import Any, NamedTuple

from farm.canonical import Json, canonical, digest
from farm.records.types import Workload

AUTOHEURISTIC = "autoheuristic"  # the tuner name of workloads imported from AutoHeuristic's logs
LEARNABLE = ("triton", "inductor", AUTOHEURISTIC)


class Subject(NamedTuple):
    """Identifies the kernel or operator that a heuristic is for, whatever the shape. `name` is what users call it."""

    tuner: str
    key: str
    name: str


def subject_and_context(workload: Workload) -> tuple[Subject, Json] | None:
    """Returns a workload's subject and context.

    Returns None if its candidates do not carry over between shapes, as with a whole graph.
    """
    tuner, definition = workload["tuner"], workload["definition"]
    if tuner == "triton" and "kernel" in definition:
        subject = kernel_subject(definition["name"], definition["kernel"], definition["autotuned"])
        return subject, plain_context(definition["arguments"])
    if tuner == "triton":  # a host function that takes a config
        return Subject(tuner, workload["family"], workload["name"]), plain_context(workload["shape"])
    if tuner == "inductor" and "gemm" in definition and not definition["gemm"].get("scaling"):
        return gemm_subject(definition["gemm"]["op"]), gemm_context(definition["gemm"])
    if tuner == AUTOHEURISTIC:
        return Subject(tuner, workload["family"], workload["name"]), workload["shape"]
    return None


def kernel_subject(name: str, fingerprint: str, autotuned: bool) -> Subject:
    return Subject("triton", digest([fingerprint, autotuned]), name)


def gemm_subject(op: str) -> Subject:
    return Subject("inductor", digest(["gemm", op]), op)


def plain_context(arguments: Json) -> Json:
    """Returns a Triton workload's arguments as a context, in which every value is a number or a category."""
    return {name: _scalar(value) for name, value in arguments.items()}


def gemm_context(gemm: Json) -> Json:
    """Returns a matrix product as a context: its sizes, its dtype, and layouts in place of its strides."""
    m, n, k = gemm["m"], gemm["n"], gemm["k"]
    *bias, left, right = gemm["strides"]
    context = {"m": m, "n": n, "k": k, "dtype": gemm["dtype"], "tf32": gemm["tf32"]}
    context |= {"left": _layout(m, k, left), "right": _layout(k, n, right)}
    if bias:
        context["bias"] = "matrix" if all(bias[0]) else "broadcast"
    return context | ({"batch": gemm["batch"]} if gemm["op"] == "bmm" else {})


def _layout(rows: int, columns: int, strides: list[int]) -> str:
    """Names the layout of a matrix. The stride along a dimension of size 1 is ignored."""
    row_stride, column_stride = strides[-2:]
    if column_stride == 1 and (row_stride == columns or rows == 1):
        return "contiguous"
    return "transposed" if row_stride == 1 and (column_stride == rows or columns == 1) else "strided"


def _scalar(value: Any) -> Any:
    """Replaces a bucket of sizes by its upper end, and any other list or dictionary by its canonical JSON."""
    if isinstance(value, dict) and value.keys() == {"from", "to"}:
        return value["to"]
    return canonical(value) if isinstance(value, list | dict) else value
