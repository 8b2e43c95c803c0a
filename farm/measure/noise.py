"""Detects other work on a device, which would disturb a timing."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np

_LONGEST_SPIN_SECONDS = 0.25
_SIGNAL = np.ones(50_000, np.float32)


def wait_for_idle_threads() -> None:
    """Waits briefly for this process's other threads to stop using the CPU.

    A thread pool spins after its last kernel, and would slow another library's next one.
    """
    deadline = time.monotonic() + _LONGEST_SPIN_SECONDS
    while time.monotonic() < deadline:
        used = time.process_time()
        time.sleep(0.005)  # other threads' time is counted only at the scheduler's ticks
        if time.process_time() - used < 0.001:
            return


def reference_seconds(device: str) -> tuple[float, float]:
    """Times a fixed reference kernel, which runs long enough for a competing process to get its turn.

    Returns the elapsed seconds, and the seconds without the turns of other processes. The second reveals a device that
    has been busy all along; where it cannot be measured, as on a GPU, it equals the first. On a CPU the kernel runs on
    all of this process's cores at once, and the slowest counts.
    """
    if device == "cuda":
        return (seconds := _gpu_reference()), seconds
    wait_for_idle_threads()
    cpus = os.sched_getaffinity(0)
    with ThreadPoolExecutor(len(cpus)) as threads:
        return max(threads.map(partial(_core_reference, threading.Barrier(len(cpus))), cpus))


def _core_reference(all_ready: threading.Barrier, cpu: int) -> tuple[float, float]:
    """Pins the calling thread to `cpu`, and returns what `reference_seconds` does for that core."""
    os.sched_setaffinity(0, [cpu])
    all_ready.wait()  # a core is faster while the others are idle
    start, own_start = time.perf_counter(), time.thread_time()
    np.correlate(_SIGNAL, _SIGNAL[:2000])  # vector arithmetic in cache, in one call outside the interpreter's lock
    elapsed, own = time.perf_counter() - start, time.thread_time() - own_start
    is_own_reliable = time.get_clock_info("thread_time").resolution < 1e-4 < own
    return elapsed, own if is_own_reliable else elapsed


def _gpu_reference() -> float:
    import torch

    buffer = _gpu_buffer()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(2_000_000)  # lets the host queue all launches before the first one runs
    start.record()
    for _ in range(40):
        buffer.add_(1)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


@cache
def _gpu_buffer() -> Any:
    import torch

    return torch.zeros(32 << 20, device="cuda").add_(1)
