"""Times a program's steps by its own clock. The programs in this folder know nothing of farm."""

import argparse
import json
import statistics
import time

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IS_SMALL = DEVICE == "cpu"  # there, a program only shows that it runs
DTYPE = torch.float32 if IS_SMALL else torch.bfloat16
_WARM_UP = 3


def options(description, steps):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--mode", default="default", help="of torch.compile")
    parser.add_argument("--steps", type=int, default=2 if IS_SMALL else steps)
    parser.add_argument("--profile", action="store_true", help="also report the GPU time of the attention kernels")
    torch.manual_seed(0)
    return parser.parse_args()


def measure(name, step, arguments):
    """Runs the steps, and prints a line of JSON with their times and the first one's result."""
    first, result = _timed(step)
    times = [_timed(step)[0] for _ in range(_WARM_UP + arguments.steps)][_WARM_UP:]
    figures = {"name": name, "result": result, "first_step_seconds": first, "step_ms": 1000 * statistics.median(times)}
    if arguments.profile and not IS_SMALL:
        figures["attention_ms"] = _attention_milliseconds(step)
    print(json.dumps(figures), flush=True)


def _timed(step):
    _synchronize()
    start = time.perf_counter()
    result = step()
    _synchronize()
    return time.perf_counter() - start, round(float(result), 3)


def _attention_milliseconds(step, steps=10):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(steps):
            step()
        _synchronize()
    kernels = [each for each in profile.key_averages() if "triton_tem" in each.key and "flex_attention" in each.key]
    return sum(each.device_time_total for each in kernels) / steps / 1000


def _synchronize():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
