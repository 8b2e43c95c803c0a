"""Measures what each change of a kernel's code gains by itself, on the kernels of one program of library_programs.py.

    python benchmarks/code_changes.py liger [--winners DIR]

It has the changes that `code` searches, clusters on every kernel with a dot, and eviction hints. An autotuned kernel
runs its winner's config, or else the best of three of its own. Each change is timed in turns with the unchanged kernel,
with the L2 cache flushed. Nothing is checked here.
"""

import argparse
import ast
import copy
import statistics
from contextlib import suppress

import library_programs
import torch

from farm.runtime.capture.untimed import FirstConfigHandler
from farm.runtime.folder import PulledFolder
from farm.runtime.triton import rewriting
from farm.runtime.triton.fingerprint import definition_of
from farm.runtime.triton.intercept import LaunchHandler, handled_by
from farm.runtime.triton.launch import Launch
from farm.runtime.triton.serving import hardware_of
from farm.tuners.triton.case_runner import TimedLaunch
from farm.tuners.triton.code_knobs import code_knobs

ROUNDS, CONFIGS = 7, 3


class Recorder(FirstConfigHandler):
    """Keeps the first launch of each kernel."""

    def __init__(self):
        super().__init__()
        self.launches = {}

    def autotuned(self, kernel, args, kwargs):
        self.launches.setdefault((launch := Launch(kernel, args, kwargs)).function, launch)
        return super().autotuned(kernel, args, kwargs)

    def jit(self, kernel, args, kwargs):
        self.launches.setdefault(kernel.fn, Launch(kernel, args, kwargs))
        return super().jit(kernel, args, kwargs)


def medians(timers):
    rounds = [[timer() for timer in timers] for _ in range(ROUNDS)]
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def good_config(launch):
    """Returns the fastest of a few of a launch's own configs."""
    timed, own, timers = TimedLaunch(launch, "cuda"), launch.stock(), {}
    for index in {(2 * each + 1) * len(own) // (2 * CONFIGS) for each in range(CONFIGS)}:
        with suppress(Exception):  # as when it needs too much shared memory
            timers[index] = timed.timer(own[index])
    _, best = min(zip(medians(timers.values()), timers, strict=True))
    return own[best]


def on_config(launch, candidate):
    """Returns the plain launch that an autotuned one makes under a candidate's config."""
    with handled_by(recorder := Recorder()):
        pinned = launch.pinned(launch.config(launch.without_changes(candidate)))
        pinned.farm_run(pinned, *launch.args, **launch.kwargs)
    return recorder.launches[launch.function]


def with_eviction(launch, policy):
    """Returns the launch with that policy on each `tl.load` of the kernel itself."""
    definition = copy.deepcopy(definition_of(launch.function))
    definition.decorator_list = []
    for call in (node for node in ast.walk(definition) if isinstance(node, ast.Call)):
        if ast.unparse(call.func) == "tl.load":
            kept = [each for each in call.keywords if each.arg not in ("eviction_policy", "cache_modifier")]
            call.keywords = [*kept, ast.keyword("eviction_policy", ast.Constant(policy))]
    kernel = rewriting._jit_like(launch.kernel, rewriting._function(launch.function, definition, {}))
    return Launch(kernel, launch.args, launch.kwargs)


def variants(launch):
    """Yields the name, the launch and the candidate of each change."""
    if launch.mentions("dot"):
        yield "num_ctas=2", Launch(launch.kernel, launch.args, launch.kwargs | {"num_ctas": 2}), {}
    for key, values in code_knobs(launch, hardware_of(launch)).items():
        yield from ((f"{key}={value}", launch, {key: value}) for value in values[:2])
    for policy in ("evict_first", "evict_last"):  # last, since what it loads outlasts the flush
        yield policy, with_eviction(launch, policy), {}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("--only", default="", help="measure only the changes whose names start with this")
    parser.add_argument("--winners", help="a pulled folder, as libraries.py leaves it")
    options = parser.parse_args()
    sections = PulledFolder(options.winners).sections() if options.winners else []
    winners = {winner.workload["key"]: winner.candidate for section in sections for winner in section.winners}
    step = getattr(library_programs, options.program)()
    with handled_by(recorder := Recorder()), getattr(step, "context", torch.enable_grad()):
        step()
    with handled_by(LaunchHandler()), torch.no_grad():
        for launch in recorder.launches.values():
            if launch.autotuned:
                launch = on_config(launch, winners.get(launch.key()) or good_config(launch))
            own = launch.stock()[0]
            stock = TimedLaunch(launch, "cuda").timer(own)
            for name, changed, candidate in (each for each in variants(launch) if each[0].startswith(options.only)):
                try:
                    before, after = medians([stock, TimedLaunch(changed, "cuda").timer(own | candidate)])
                    result = f"{before:7.1f} → {after:7.1f} µs {before / after:5.2f}x"
                except Exception as error:
                    result = f"{type(error).__name__}: {' '.join(str(error).split())[-80:]}"
                print(f"{launch.function.__name__:44}{name:22}{result}", flush=True)


if __name__ == "__main__":
    main()
