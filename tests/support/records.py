"""Makes records and workloads for tests, with plain defaults."""

from farm.canonical import digest
from farm.records.types import TaskId, stamp

CPU = "cpu-znver3-avx2-4t"
GPU = "cuda-h100-80gb-hbm3-sm90"
TOOLCHAIN = {"compiler": "1.0"}
CHECK = {"kind": "reference", "digest": "check", "inputs": ["input"]}
UNCHECKED = {"kind": "unchecked", "digest": "", "inputs": []}


def workload(name="dense", **fields):
    defaults = {"tuner": "toy", "shape": {"m": 128}, "family": "family", "definition": {"source": name}}
    return {"key": digest(name), "name": name} | defaults | fields


def task(name="dense", hardware=CPU, toolchain=TOOLCHAIN):
    return TaskId(digest(name), hardware, digest(toolchain))


def _measured(name):
    return stamp() | {
        "workload": digest(name),
        "tuner": "toy",
        "name": name,
        "shape": {"m": 128},
        "hardware": CPU,
        "toolchain": TOOLCHAIN,
        "check": CHECK,
        "cache": "warm",
        "node": "node-a",
        "device": "cores 0-3",
        "campaign": "nightly",
    }


def trial(block, microseconds=None, name="dense", **fields):
    """Returns a trial of the candidate {"BLOCK": block}. Without `microseconds`, its outcome is wrong."""
    result = {
        "kind": "trial",
        "candidate": {"BLOCK": block},
        "outcome": "ok" if microseconds else "wrong",
        "samples": [microseconds] if microseconds else [],
        "microseconds": microseconds,
    }
    return _measured(name) | result | fields


def final(times, name="dense", stock=(), **fields):
    """Returns a final. `times` maps each finalist's block to its microseconds, with the winner first."""
    finalists = [
        {"candidate": {"BLOCK": block}, "microseconds": time, "samples": [time] * 3, "stock": block in stock}
        for block, time in times.items()
    ]
    result = {
        "kind": "final",
        "finalists": finalists,
        "baseline": {"name": "torch", "microseconds": 100.0, "samples": [100.0] * 3},
        "rivals": [digest(finalist["candidate"]) for finalist in finalists],
    }
    return _measured(name) | result | fields


def revocation(**fields):
    return stamp() | {"kind": "revocation", "reason": "bad"} | fields
