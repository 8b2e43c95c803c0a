"""The stored facts. Each is plain JSON and never changes; readers keep the kinds and fields that they do not know."""

import secrets
import time
from typing import Literal, NamedTuple, NotRequired, TypedDict

from farm.canonical import Json, digest

FORMAT_VERSION = 1

Candidate = Json  # what a tuner builds a kernel from; its key is its digest
Toolchain = dict[str, str]
Outcome = Literal["ok", "wrong", "build_error", "out_of_resources", "run_error", "timeout", "crash"]
CheckKind = Literal["reference", "agreement", "unchecked"]


class Work(TypedDict):
    """What one call must do at the least."""

    flops: int
    bytes: int
    dtype: str  # of its arithmetic


class Peak(TypedDict):
    """What a device was measured to do in a second."""

    flops: float  # in the work's dtype
    bandwidth: float


class Alias(TypedDict):
    name: str
    shape: Json


class Workload(TypedDict):
    """What is tuned, whatever the hardware."""

    key: str
    tuner: str
    name: str
    shape: Json
    family: str  # shared by workloads that differ only in shape: their records warm-start each other
    definition: Json  # the tuner's own: enough to export and to serve a winner
    work: NotRequired[Work]
    aliases: NotRequired[list[Alias]]  # if entries have called it by several names


class Check(TypedDict):
    kind: CheckKind
    digest: str  # of the inputs and of whatever decides the right answer
    inputs: list[str]  # one name for each input that the kernel was checked on


class Stamp(TypedDict):
    id: str
    time: float  # seconds since 1970


class Measured(Stamp):
    workload: str
    tuner: str
    name: str
    shape: Json
    hardware: str
    toolchain: Toolchain
    check: Check
    cache: Literal["warm", "cold"]
    node: str
    device: str
    campaign: str
    repeats: NotRequired[int]  # times that the timing was repeated, because a reference kernel ran slowly
    slowdown: NotRequired[float]  # of that kernel, where the device never calmed down


class Trial(Measured):
    kind: Literal["trial"]
    candidate: Candidate
    outcome: Outcome
    samples: list[float]  # microseconds; empty unless ok
    microseconds: float | None
    error: NotRequired[str]


class Timing(TypedDict):
    samples: list[float]
    microseconds: float


class Finalist(Timing):
    candidate: Candidate
    stock: bool  # among those that the user would get with no farm


class Baseline(Timing):
    name: str


class Final(Measured):
    """Finalists and baseline, checked again and timed interleaved on one device."""

    kind: Literal["final"]
    finalists: list[Finalist]  # in rank order: the first is the winner
    baseline: Baseline | None
    rivals: list[str]  # keys of all candidates that were invited, whether or not they passed
    work: NotRequired[Work]
    peak: NotRequired[Peak]  # with the work, the winner's roofline


class Revocation(Stamp):
    """Names records, a candidate of a workload, or a node and a time span."""

    kind: Literal["revocation"]
    reason: str
    records: NotRequired[list[str]]
    workload: NotRequired[str]
    candidate: NotRequired[str]  # its key
    hardware: NotRequired[str]  # narrows `candidate` to one class
    node: NotRequired[str]
    since: NotRequired[float]
    until: NotRequired[float]


Record = Trial | Final | Revocation


class TaskId(NamedTuple):
    workload: str
    hardware: str
    toolchain: str  # its digest


def task_id(record: Measured) -> TaskId:
    return TaskId(record["workload"], record["hardware"], digest(record["toolchain"]))


def stamp() -> Stamp:
    """Ids sort by time, which keeps a database's index compact."""
    now = time.time_ns()
    return {"id": f"{now:016x}{secrets.token_hex(8)}", "time": now / 1e9}


def names_of(workload: Workload) -> list[Alias]:
    """Each name and shape that entries have given it."""
    return [{"name": workload["name"], "shape": workload["shape"]}, *workload.get("aliases", ())]
