"""Defines what a child process does for its parent. User code and candidates run here and nowhere else.

The parent imports this module to name the methods that it calls, so importing it must import no framework.
"""

import gc
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, cast

import psutil
from threadpoolctl import threadpool_limits

from farm.measure.noise import reference_seconds, wait_for_idle_threads
from farm.records.history import Winner
from farm.records.types import Candidate, Peak, Trial, Workload
from farm.tuners.protocol import Bench, Kernel, KernelWithParts, Knowledge, Request, Site, Task, Tuner

BASELINE, UNTUNED = "baseline", "untuned"  # stand for those timers of a bench where a candidate's key is expected
_BENCHES_KEPT = 3  # the most recently used, since tasks take turns on a slot
_GPU_BENCHES_KEPT, _SPARE_SHARE = 16, 3 / 4  # while that share of the GPU's memory and of its host's is free
_LEAK_SHARE = 1 / 32  # of a GPU's memory and of its host's


class ChildHandler:
    """Answers the parent's calls in a child process, mostly by passing them on to the tuner.

    A child does one of three jobs: it discovers and builds, it keeps one searcher (`start_search` comes first),
    or it checks and times on one slot (`open_bench` comes first).
    """

    def __init__(self, tuner: Tuner, site: Site, threads: int) -> None:
        self._tuner, self._site = tuner, site
        self._benches: dict[tuple[str, str], Bench] = {}
        self._timers: dict[str, Callable[[], float]] = {}
        self._kernels: dict[str, Kernel] = {}
        os.environ.update(thread_variables(threads))
        threadpool_limits(threads)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(threads)

    def pin(self, cpus: list[int]) -> None:
        """Restricts every thread of this process to these hardware threads."""
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cpus)

    def memory(self) -> int:
        """Returns the bytes that this process uses on the host and the GPU together."""
        on_gpu = cuda.memory_allocated() if (cuda := _opened_cuda()) else 0
        return psutil.Process().memory_info().rss + on_gpu

    def harmless_growth(self) -> int:
        """Returns by how many bytes a child that uses a GPU may grow, or 0 for any other.

        Such a child keeps every kernel that it has loaded, and another must start CUDA and import the user's code.
        """
        on_gpu = cuda.get_device_properties().total_memory if (cuda := _opened_cuda()) else 0
        return int(_LEAK_SHARE * min(on_gpu, psutil.virtual_memory().total))

    def discover(self, request: Request) -> list[Task]:
        return self._tuner.discover(request, self._site)

    def resolve(self, task: Task, winners: Mapping[str, Winner]) -> Task:
        return self._tuner.resolve(task, winners, self._site)

    def revive(self, workload: Workload, winner: Candidate) -> Task | None:
        return self._tuner.revive(workload, winner, self._site)

    def start_search(self, task: Task, knowledge: Knowledge) -> None:
        self._searcher = self._tuner.searcher(task, knowledge, self._site)

    def propose(self, results: list[Trial], count: int) -> list[Candidate] | None:
        """Shows the searcher the new results, and asks it for up to `count` candidates."""
        if results:
            self._searcher.observe(results)
        return self._searcher.propose(count)

    def build(self, task: Task, candidate: Candidate) -> Any:
        return self._tuner.build(task, candidate, self._site)

    def warm_up(self) -> None:
        """Starts the device, and loads the kernels that the reference timing and the output checks use."""
        from farm.measure.outputs import warm_up_checks

        self.reference_seconds()
        warm_up_checks(self._site.hardware.device)

    def import_user_code(self, request: Request) -> None:
        self._tuner.import_user_code(request, self._site)

    def open_bench(self, task: Task) -> str:
        """Switches to the task's bench, unloads all kernels, and returns the bench's `cache`."""
        key = (task.workload["key"], task.check["digest"])
        self._timers.clear()
        self._kernels.clear()
        self._workload = task.workload
        kept = self._benches.pop(key, None)
        self._bench = self._benches[key] = kept or self._tuner.bench(task, self._site)
        while len(self._benches) > _most_benches():
            del self._benches[next(iter(self._benches))]
        return self._bench.cache

    def drop_benches(self) -> None:
        self._benches.clear()
        self._timers.clear()
        self._kernels.clear()
        del self._bench
        gc.collect()

    def needs_witnesses(self) -> bool:
        return self._bench.needs_witnesses()

    def witness(self, candidate: Candidate, artifact: Any) -> None:
        self._bench.witness(candidate, artifact)

    def check(self, key: str, candidate: Candidate, artifact: Any) -> None:
        """Loads and checks a kernel. Only if it passes can it be timed, under `key`."""
        kernel = self._bench.load(candidate, artifact)
        kernel.check()
        self._timers[key] = kernel.time
        self._kernels[key] = kernel

    def breakdown(self, key: str) -> dict[str, float]:
        return cast(KernelWithParts, self._kernels[key]).breakdown()

    def load_baseline(self) -> str | None:
        """Makes the bench's baseline ready to be timed under BASELINE, and returns its name, or None if it has none."""
        baseline = self._bench.baseline()
        if baseline is None:
            return None
        name, self._timers[BASELINE] = baseline
        return name

    def load_untuned(self) -> bool:
        """Makes `Bench.untuned` ready to be timed under UNTUNED, and says whether the bench has it."""
        if timer := self._bench.untuned():
            timer()  # its first call may compile
            self._timers[UNTUNED] = timer
        return bool(timer)

    def time(self, key: str, after_another: bool) -> float:
        """Returns one sample, in microseconds.

        `after_another` says that other code has just run, whose threads may still be spinning on the CPU.
        """
        if after_another and self._site.hardware.kind != "cuda":
            wait_for_idle_threads()
        return float(self._timers[key]())

    def unload(self, key: str) -> int:
        """Drops a kernel, and returns the bytes still in use."""
        self._timers.pop(key, None)
        self._kernels.pop(key, None)
        return self.memory()

    def peak(self) -> Peak | None:
        """Measures the device's peak rates for the open task's dtype, or returns None if that fails."""
        from farm.measure.peaks import measure_peak

        with suppress(RuntimeError):  # such as a full device; the task can go on without a roofline
            return measure_peak(self._site.hardware.device, self._workload["work"]["dtype"])
        return None

    def reference_seconds(self) -> tuple[float, float]:
        return reference_seconds(self._site.hardware.device)


def _opened_cuda() -> Any:
    """Returns `torch.cuda` if this process has opened a GPU, or else None."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def _most_benches() -> int:
    """Returns how many benches may stay open. A GPU waits while one is opened again, so spare memory goes to more."""
    if cuda := _opened_cuda():
        (free, total), host = cuda.mem_get_info(), psutil.virtual_memory()
        if min(free / total, host.available / host.total) > _SPARE_SHARE:
            return _GPU_BENCHES_KEPT
    return _BENCHES_KEPT


def thread_variables(threads: int) -> dict[str, str]:
    """Returns the environment variables that size the frameworks' thread pools."""
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TVM_NUM_THREADS"), str(threads))
