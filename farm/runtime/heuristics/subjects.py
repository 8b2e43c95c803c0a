"""What a heuristic is about, and the context in which it sees one workload. Learning and serving both ask here."""

from typing import Any, NamedTuple

from farm.canonical import Json, canonical, digest
from farm.records.types import Workload

AUTOHEURISTIC = "autoheuristic"  # stands for the tuner, in what was read from its logs
LEARNABLE = ("triton", "inductor", AUTOHEURISTIC)


class Subject(NamedTuple):
    tuner: str
    key: str
    name: str


def situate(workload: Workload) -> tuple[Subject, Json] | None:
    """None where candidates do not carry over between shapes, as with a whole graph."""
    tuner, definition = workload["tuner"], workload["definition"]
    if tuner == "triton" and "kernel" in definition:
        subject = kernel_subject(definition["name"], definition["kernel"], definition["autotuned"])
        return subject, plain_context(definition["arguments"])
    if tuner == "triton":  # a host function that takes a config
        return Subject(tuner, workload["family"], workload["name"]), plain_context(workload["shape"])
    if tuner == "inductor" and "gemm" in definition:
        return gemm_subject(definition["gemm"]["op"]), gemm_context(definition["gemm"])
    if tuner == AUTOHEURISTIC:
        return Subject(tuner, workload["family"], workload["name"]), workload["shape"]
    return None


def kernel_subject(name: str, fingerprint: str, autotuned: bool) -> Subject:
    return Subject("triton", digest([fingerprint, autotuned]), name)


def gemm_subject(op: str) -> Subject:
    return Subject("inductor", digest(["gemm", op]), op)


def plain_context(arguments: Json) -> Json:
    return {name: _plain(value) for name, value in arguments.items()}


def gemm_context(gemm: Json) -> Json:
    m, n, k = gemm["m"], gemm["n"], gemm["k"]
    *bias, left, right = gemm["strides"]
    context = {"m": m, "n": n, "k": k, "dtype": gemm["dtype"], "tf32": gemm["tf32"]}
    context |= {"left": _layout(m, k, left), "right": _layout(k, n, right)}
    if bias:
        context["bias"] = "matrix" if all(bias[0]) else "broadcast"
    return context | ({"batch": gemm["batch"]} if gemm["op"] == "bmm" else {})


def _layout(rows: int, columns: int, strides: list[int]) -> str:
    """The stride along a size of 1 means nothing."""
    down, across = strides[-2:]
    if across == 1 and (down == columns or rows == 1):
        return "contiguous"
    return "transposed" if down == 1 and (across == rows or columns == 1) else "strided"


def _plain(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() == {"from", "to"}:  # a bucket of sizes
        return value["to"]
    return canonical(value) if isinstance(value, list | dict) else value
