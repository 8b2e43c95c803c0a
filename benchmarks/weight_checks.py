"""Measures what share of a compiled DistilBERT's call goes into checking that its weights have not changed.

    python benchmarks/weight_checks.py                      # weights in torch's memory, in a mapped file, and shared
    python benchmarks/weight_checks.py --no-userfaultfd     # as in a container that forbids it
    python benchmarks/weight_checks.py --device cuda

The check is timed within real calls, so with the caches that a call leaves behind. A page fault is caused before each
call: without one, the check would know that no page was written, and skip its costliest part. A GPU works while the
host checks, so there calls take turns with ones whose check is left out, and with ones after a CUDA graph's replay.
"""

import argparse
import itertools
import mmap
import statistics
import tempfile
import time
import warnings
from unittest import mock

import torch
import transformers

import farm
from farm.compiler.executor import executor, pages
from farm.compiler.executor.binding import Binder

WARM_UP_CALLS = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--memory", action="append", choices=["torch", "file", "shared"])
    parser.add_argument("--no-userfaultfd", action="store_true")
    parser.add_argument("--calls", type=int, default=40)
    args = parser.parse_args()

    warnings.simplefilter("ignore", farm.MissWarning)
    torch.set_grad_enabled(False)
    if args.no_userfaultfd:
        pages.can_protect = lambda: False
    if args.device == "cuda":
        return compare_on_gpu(args.calls)
    print(f"userfaultfd: {pages.can_protect()}, threads: {torch.get_num_threads()}")
    checks = time_checks()
    ids = torch.randint(1000, 20000, (1, 128))
    with tempfile.TemporaryDirectory(prefix="farm-benchmark-") as folder:
        for memory in args.memory or ["torch", "file", "shared"]:
            model = distilbert(memory, folder)
            compiled = torch.compile(model, backend="farm", options={"keep_pytorch": False})
            times = [time_call(compiled, ids, checks) for _ in range(WARM_UP_CALLS + args.calls)][WARM_UP_CALLS:]
            call, check = map(statistics.median, zip(*times, strict=True))
            print(f"{memory:>6}: call {call * 1e3:7.2f} ms, check {check * 1e3:6.3f} ms, {check / call:.2%}")


def compare_on_gpu(calls, rounds=15):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.zeros(1, device="cuda")
    ids, flag_state = torch.randint(1000, 20000, (1, 128), device="cuda"), executor.flag_state
    for dtype in (torch.float32, torch.float16):
        compiled = torch.compile(distilbert("torch", None).to("cuda", dtype), backend="farm")
        samples, states = {"unchecked": [], "checked": [], "after a replay": []}, []

        def noting(weights, states=states):
            states[:] = [flag_state(weights)]
            return states[0]

        for _, (way, times) in itertools.product(range(rounds), samples.items()):
            with mock.patch.object(executor, "flag_state", noting):
                for _ in range(WARM_UP_CALLS):
                    compiled(ids)
            with mock.patch.object(
                executor, "flag_state", (lambda _, x=states[0]: x) if way == "unchecked" else flag_state
            ):
                for _ in range(calls):
                    if way == "after a replay":
                        graph.replay()
                    times.append(time_call(compiled, ids, [])[0])
        medians = {way: statistics.median(times) for way, times in samples.items()}
        print(dtype, *(f"{way}: {x * 1e3:.3f} ms, {x / medians['unchecked'] - 1:+.1%};" for way, x in medians.items()))


def distilbert(memory, folder):
    """Returns a DistilBERT with random weights in that kind of memory."""
    model = transformers.DistilBertModel(transformers.DistilBertConfig()).eval()
    if memory == "file":
        model.save_pretrained(folder)
        return transformers.DistilBertModel.from_pretrained(folder).eval()
    return model.share_memory() if memory == "shared" else model


def time_checks():
    """Returns a list that gains the seconds of every look-up of a graph's weights."""
    seconds, bind = [], Binder.bind_sources

    def timed(*arguments):
        began = time.perf_counter()
        binding = bind(*arguments)
        seconds.append(time.perf_counter() - began)
        return binding

    Binder.bind_sources = timed
    return seconds


def time_call(compiled, ids, checks):
    """Returns the seconds of one call, and those of its checks."""
    checks.clear()
    with mmap.mmap(-1, mmap.PAGESIZE) as page:
        page[0] = 1
    began = time.perf_counter()
    compiled(ids).last_hidden_state[0, 0, 0].item()  # which waits for a GPU
    return time.perf_counter() - began, sum(checks)


if __name__ == "__main__":
    main()
