"""Builds trials, records and models for the tests of learned heuristics."""

import json
import math
from dataclasses import asdict

from farm.canonical import digest
from farm.hardware.classes import parse_class
from farm.runtime.heuristics.model import MODEL_FORMAT, HeuristicModel
from farm.runtime.triton.toolchain import toolchain
from tests.support import records

BLOCKS = (32, 128, 512, 2048)
SIZES = tuple(16 * round(4 * 1.45**step) for step in range(14))  # 64 to 8016
TOOLCHAIN = toolchain(parse_class("interpreter"))
_TASK_FIELDS = {"tuner": "triton", "hardware": "interpreter", "toolchain": TOOLCHAIN}


def microseconds(n, block):
    """Returns the time of a made-up kernel, which is fastest where the block is a quarter of the size."""
    return 10 * (1 + 0.2 * math.log(4 * block / n) ** 2)


def kernel_workload(n):
    definition = {"name": "scale", "kernel": "code", "autotuned": True, "arguments": {"N": n, "x": "torch.float16"}}
    return records.workload(f"scale {n}", tuner="triton", definition=definition, shape={"n": n})


def kernel_trial(n, block, time, **fields):
    return records.trial(block, time, name=f"scale {n}", **_TASK_FIELDS | {"shape": {"n": n}} | fields)


def add_trials(store, sizes=SIZES, time=microseconds):
    """Stores a trial of every block at every size, and one final, so that there is something to pull."""
    trials = [kernel_trial(n, block, time(n, block)) for n in sizes for block in BLOCKS]
    final = records.final({32: 10.0}, name=f"scale {sizes[0]}", **_TASK_FIELDS)
    store.add([*trials, final], map(kernel_workload, sizes))
    return trials


def one_leaf(configs, when, ranges, slowdown=1.0):
    """Returns a model that ranks `configs` in the given order at every shape of one region."""
    tree = {"ranking": list(range(len(configs))), "slowdown": slowdown}
    return HeuristicModel(configs, tree, [{"when": when, "ranges": ranges}], 1.25)


def heuristic_record(subject, hardware, versions, model, oversized=()):
    """Returns a record with the fields that serving and code generation read."""
    return {
        "id": digest(subject),
        "format": MODEL_FORMAT,
        "tuner": subject.tuner,
        "subject": subject.key,
        "name": subject.name,
        "hardware": str(hardware),
        "toolchain": versions,
        "model": asdict(model),
        "oversized": list(oversized),
        "metadata": {},
        "validation": {"regret": 1.0, "worst": 1.0, "fixed_regret": 2.0},
    }


def as_files(record):
    """Returns the record as the files of a pulled folder, by path."""
    return {f"{record['hardware']}/heuristics/{record['name']}.json": json.dumps(record).encode()}
