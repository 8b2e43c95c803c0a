"""Drives the MetaSchedule tuner in this process, as the cluster would."""

import json
from pathlib import Path

import torch

from farm.hardware.classes import cuda_class
from farm.hardware.cpu import cpu_class
from farm.runtime.folder import PulledSection, PulledWinner, write_folder
from farm.tuners.metaschedule.tuner import TUNER
from farm.tuners.protocol import Site
from farm.tuners.sources import Sources

ROOT = Path(__file__).parent
CONV = {"batch": 2, "in_channels": 4, "out_channels": 16, "height": 9, "width": 7, "kernel_size": 3, "padding": 1}


def cpu_site(scratch):
    return Site(cpu_class(torch.get_num_threads()), ROOT, scratch)


def gpu_site(scratch):
    return Site(cuda_class(torch.cuda.get_device_name(), torch.cuda.get_device_capability()), ROOT, scratch)


def plan(entry, root=ROOT):
    return TUNER.plan(TUNER.entries["op" if "op" in entry else "tir"](**entry), Sources(root))


def discover(site, **entry):
    """Returns the task of a campaign entry that has one shape."""
    (request,) = plan(entry, site.root)
    (task,) = TUNER.discover(request, site)
    return task


def checked(task, site, candidate=None, bench=None):
    """Builds and checks a candidate, by default the stock one, after passing it through JSON. Returns its kernel."""
    candidate = json.loads(json.dumps(candidate or task.stock[0]))
    kernel = (bench or TUNER.bench(task, site)).load(candidate, TUNER.build(task, candidate, site))
    kernel.check()
    return kernel


def trial(task, site, candidate, microseconds=1.0):
    """Returns a successful trial, with only the fields that a searcher reads."""
    return {
        "workload": task.workload["key"],
        "hardware": site.hardware.name,
        "shape": task.workload["shape"],
        "candidate": json.loads(json.dumps(candidate)),
        "outcome": "ok",
        "microseconds": microseconds,
    }


def take(searcher, count):
    """Returns the searcher's next `count` candidates, or all that it has left."""
    candidates = []
    while len(candidates) < count and (batch := searcher.propose(min(8, count - len(candidates)))) is not None:
        candidates += batch
    return candidates


def pull(folder, site, tasks):
    """Writes and returns a pulled folder in which each task's stock candidate has won."""
    winners = [PulledWinner(task.workload, task.stock[0], 1.0) for task in tasks]
    write_folder(folder, [PulledSection(site.hardware, TUNER.name, TUNER.toolchain(site.hardware), winners)])
    return folder
