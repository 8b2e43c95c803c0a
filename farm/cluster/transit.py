"""Wraps the worker call that proposes candidates, so that they pass through the driver as `Encoded` text.

A TVM trace is hundreds of nested lists. Unpickling, hashing and encoding each one would take much of the time of the
driver, of which a campaign has only one. So the worker that proposes a candidate encodes and hashes it, and the
driver passes that text on: to the worker that measures it, and into its record.

It runs on the worker, and the WorkerNode sees only plain candidates.
"""

from farm.canonical import Encoded, encoded
from farm.hardware.classes import HardwareClass
from farm.records.types import Candidate, Trial
from farm.tuners.protocol import Knowledge, Task
from farm.worker.node import WorkerNode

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
