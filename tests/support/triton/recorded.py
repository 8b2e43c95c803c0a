"""Launches real binaries on an absent GPU, whose driver notes each launch."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import fixed
import torch
import triton
import triton.language as tl
from triton.runtime.driver import driver

from farm.runtime.activation import Activation
from farm.runtime.folder import PulledSection, PulledWinner, write_folder
from farm.runtime.triton import serving, stock
from farm.runtime.triton.intercept import handled_by
from farm.runtime.triton.launch import Launch
from farm.runtime.triton.signatures import launch_digest
from farm.runtime.triton.task_launcher import Choice, TaskLauncher
from farm.runtime.triton.toolchain import toolchain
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


class Factor:
    """Is described by its class alone, so all instances give one signature."""

    def __init__(self, number):
        self.number = number


@triton.jit
def multiply(x, FACTOR: tl.constexpr, IS_OBJECT: tl.constexpr):
    tl.store(x, tl.load(x) * (FACTOR.number if IS_OBJECT else FACTOR))


def served_binaries(hardware, folder, is_object):
    """Serves a winner with 8 warps to launches with the factors 2, 3, 2 and 3, and then compiles the first again.

    Returns each binary's warps and number, the misses, and how often a task was looked up.
    """
    x, factors = torch.ones(1), [*map(Factor if is_object else float, (2.0, 3.0))]
    winners, misses = {}, []
    for factor in factors:
        launch = Launch(multiply, (x, factor, is_object), {"grid": (1,), "warmup": False})
        definition = {"name": "multiply", "autotuned": False}
        workload = {"key": launch.key(), "tuner": "triton", "name": "a", "shape": {}, "family": ""}
        check = {"launches": [launch_digest(launch)]}
        candidate = {"num_warps": 8, "num_stages": 3}
        winners[launch.key()] = PulledWinner(workload | {"definition": definition}, candidate, 1.0, check=check)
    write_folder(folder, [PulledSection(hardware, "triton", toolchain(hardware), [*winners.values()])])
    with (
        recording(hardware),
        patch.multiple(serving, _gpu_classes=lambda: [hardware], hardware_of=lambda launch: hardware),
        patch.object(stock, "is_capturing_graph", lambda launch: False),
        handled_by(serving.TunedLaunchHandler(Activation(str(folder), "stock"), misses.append)),
    ):
        binaries = [multiply[(1,)](x, factor, is_object) for factor in factors]
        with patch.object(launchers := multiply.farm_launchers, "key", wraps=launchers.key) as look_up:
            binaries += [multiply[(1,)](x, factor, is_object) for factor in factors]
            binaries.append(multiply.run(x, factors[0], is_object, grid=(1,), warmup=True))
    return [(each.metadata.num_warps, binaries.index(each)) for each in binaries], misses, look_up.call_count
