"""Wraps the worker calls that measure and release, so that the workers do what they can of the driver's work.

The worker that measures a candidate also validates and encodes its record, since a campaign has only one driver.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from farm.canonical import Encoded
from farm.cluster.transit import Proposal
from farm.database.rows import RecordRow, record_row
from farm.hardware.classes import HardwareClass
from farm.hardware.slots import Slot
from farm.tuners.protocol import Task
from farm.worker.node import Results, WorkerNode


@dataclass
class EncodedResults(Results):
    """Holds a node's answer with a row for each record. Only a wrong trial has its candidate outside its row."""

    rows: list[RecordRow] = field(default_factory=list)


def measure(
    node: WorkerNode, task: Task, slot: Slot, batch: Sequence[Proposal], best: float, is_eager: bool = True
) -> EncodedResults:
    """Calls `WorkerNode.measure`. In its rows and in `unbuilt`, each candidate returns in the form it was sent."""
    candidates = [json.loads(each.text) if isinstance(each, Encoded) else each for each in batch]
    results = node.measure(task, slot, candidates, best, is_eager)
    # They are matched by identity, since 1, 1.0 and True are equal in Python and are three different candidates.
    sent = dict(zip(map(id, candidates), batch, strict=True))

    def as_sent(candidate: object) -> Any:
        return sent.get(id(candidate), candidate)

    rows = [record_row({**record, "candidate": as_sent(record.get("candidate"))}) for record in results.records]
    records: list[Any] = [
        each if each.get("outcome") == "wrong" else {**each, "candidate": {}} for each in results.records
    ]
    return EncodedResults(records, results.waited, list(map(as_sent, results.unbuilt)), results.preview, rows)


def release(node: WorkerNode, workloads: Sequence[str], hardware: HardwareClass) -> None:
    """Calls `WorkerNode.release` for each of several tasks."""
    for workload in workloads:
        node.release(workload, hardware)
