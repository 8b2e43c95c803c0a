"""Wraps the two worker calls whose candidates pass through the driver, so that they travel as `Encoded` text.

A TVM trace is hundreds of nested lists. Unpickling, hashing and encoding each one would take much of the time of the
driver, of which a campaign has only one. So the worker that proposes a candidate encodes and hashes it, and the
driver passes that text on: to the worker that measures it, and into its record.

Both functions run on the worker, and the WorkerNode sees only plain candidates.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from farm.canonical import Encoded, encoded
from farm.hardware.classes import HardwareClass
from farm.hardware.slots import Slot
from farm.records.types import Candidate, Trial
from farm.tuners.protocol import Knowledge, Task
from farm.worker.node import Results, WorkerNode

Proposal = Candidate | Encoded  # the driver may only pass it on, or give it to `digest` or `canonical`


def propose(
    node: WorkerNode,
    task: Task,
    hardware: HardwareClass,
    knowledge: Knowledge | None,
    results: list[Trial],
    count: int,
    searcher_index: int,
) -> list[Encoded] | None:
    """Calls `WorkerNode.propose`, and encodes its candidates."""
    candidates = node.propose(task, hardware, knowledge, results, count, searcher_index)
    return None if candidates is None else list(map(encoded, candidates))


def measure(node: WorkerNode, task: Task, slot: Slot, batch: Sequence[Proposal], best: float) -> Results:
    """Calls `WorkerNode.measure`. In its records and in `unbuilt`, each candidate returns in the form it was sent."""
    candidates = [json.loads(each.text) if isinstance(each, Encoded) else each for each in batch]
    results = node.measure(task, slot, candidates, best)
    # They are matched by identity, since 1, 1.0 and True are equal in Python and are three different candidates.
    sent = dict(zip(map(id, candidates), batch, strict=True))

    def as_sent(candidate: object) -> Any:
        return sent.get(id(candidate), candidate)

    records: list[Any] = [{**record, "candidate": as_sent(record.get("candidate"))} for record in results.records]
    return replace(results, records=records, unbuilt=list(map(as_sent, results.unbuilt)))
