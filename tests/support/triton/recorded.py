"""Launches real binaries on an absent GPU, whose driver notes each launch."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import fixed
import torch
from triton.runtime.driver import driver

from farm.runtime.triton.launch import Launch
from farm.runtime.triton.signatures import launch_digest
from farm.runtime.triton.task_launcher import Choice, TaskLauncher
from farm.tuners.triton.building import _offline


@contextmanager
def recording(hardware):
    """Yields a list that gains the warps, the grid and the arguments of each launch."""
    launches = []

    def launcher(source, metadata):
        return lambda *given: launches.append((metadata.num_warps, given[:3], given[9:]))

    with _offline(hardware):
        driver.active.launcher_cls = launcher
        driver.active.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 2**17},
            load_binary=lambda *_: (1, 2, 32, 0, 1024),
            unload_module=lambda _: None,
        )
        yield launches


def repeated(hardware, candidate):
    """Launches a candidate three times, each on other tensors, and the last time with a hook on the kernel.

    Returns the launches, in which a tensor is its number, and how many of them went through Triton's `run`.
    """
    kernel, tensors = fixed.transpose, [torch.empty(240) for _ in range(6)]

    def arguments(x, y):
        return (x,), {"n": 20, "y": y, "m": 12, "grid": lambda meta: (12 // meta["BM"] * 3,), "warmup": False}

    first = Launch(kernel, *arguments(*tensors[:2]))
    choice = Choice([candidate], is_hit=True, checked=frozenset([launch_digest(first)]))
    with recording(hardware) as launches, patch.object(kernel, "farm_run", wraps=kernel.farm_run) as run:
        launcher = TaskLauncher(first, choice, None, None)
        launcher.launch(*arguments(*tensors[:2]))
        before = run.call_count
        launcher.launch(*arguments(*tensors[2:4]))
        counts, hooked = [run.call_count - before], []
        kernel.add_pre_run_hook(lambda *args, **kwargs: hooked.append(1))
        launcher.launch(*arguments(*tensors[4:]))
        kernel.pre_run_hooks.clear()
    numbers = {id(x): f"tensor {n}" for n, x in enumerate(tensors)}
    shown = [(warps, grid, [numbers.get(id(x), x) for x in values]) for warps, grid, values in launches]
    return shown, [*counts, len(hooked)]
