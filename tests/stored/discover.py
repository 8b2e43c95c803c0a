"""Prints as JSON the keys of the tasks that campaigns have: `discover.py CAMPAIGN CLASS [CAMPAIGN CLASS ...]`.

It is a program of its own, because a tuner's variables must be set before its framework is imported.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from farm.campaign.plan import plan_campaign
from farm.hardware.classes import parse_class
from farm.tuners.protocol import Site

LOOKED_UP = ("programs", "checked", "graphs", "inputs", "kernel")  # serving finds a model or a Triton kernel by these


def tasks_of(campaign, hardware, scratch):
    plan = plan_campaign(campaign)
    for item in plan.items:
        os.environ.update(item.tuner.environment(hardware))
        item.tuner.preload(hardware)
        yield from item.tuner.discover(item.request, Site(hardware, plan.sources.root, scratch))


def keys_of(task):
    workload = task.workload
    shape = ", ".join(f"{name}={value}" for name, value in sorted(workload["shape"].items()))
    return {
        "task": f"{workload['name']}({shape})",
        **{field: workload[field] for field in ("tuner", "key", "family")},
        "check": task.check["digest"],
        "check_inputs": task.check["inputs"],
        **{k: v for k, v in workload["definition"].items() if k in LOOKED_UP},
    }


if __name__ == "__main__":
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        for campaign, hardware in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
            found[campaign] = [keys_of(task) for task in tasks_of(campaign, parse_class(hardware), Path(scratch))]
    print(json.dumps(found))
