"""Shows where a model's call goes on a CPU, kernel by kernel, with the caches as the model leaves them.

taskset -c 0-3 python benchmarks/kernel_profile.py bert --dtype bfloat16
python benchmarks/kernel_profile.py distilbert --scheme int8-dynamic
"""

import argparse
import statistics
import time
import warnings
from collections import defaultdict
from unittest.mock import patch

import numpy as np
import torch
from models import loaded

import farm
from farm.compiler.executor.executor import Executor, _run_steps
from farm.hardware.cpu import cpu_class


def timed(function, seconds, label):
    def call(*args):
        began = time.perf_counter()
        function(*args)
        seconds[label].append(time.perf_counter() - began)

    return call


def time_steps(seconds):
    """Has the executors that are made from now on call their steps one by one, and add their times to `seconds`."""
    add_steps = Executor._add_steps

    def add_timed_steps(executor, steps, compiled):
        lifetimes = add_steps(executor, steps, compiled)
        pairs = zip(steps, executor._steps, strict=True)
        executor._steps = [
            x._replace(run=timed(x.run, seconds, label_of(step, compiled)), kernel=None) for step, x in pairs
        ]
        return lifetimes

    Executor._add_steps = add_timed_steps


def label_of(step, compiled):
    if getattr(step, "key", None) not in compiled:
        return f"{step.name}, in PyTorch"
    operands = " ".join("x".join(map(str, view.shape)) for view in step.inputs[:2])
    return f"{step.name[:40]} {operands} to {'x'.join(map(str, step.output.shape))}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a function of jobs/models.py")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--scheme", help="of quantisation, as `quantized` in jobs/models.py takes it")
    parser.add_argument("--database", help="a pulled folder")
    parser.add_argument("--threads", type=int, help="default: the usable physical cores")
    parser.add_argument("--calls", type=int, default=60)
    args = parser.parse_args()
    warnings.simplefilter("ignore", farm.MissWarning)
    torch.set_num_threads(cpu_class(args.threads).threads)
    torch.set_grad_enabled(False)
    shape = {"model": args.model, "dtype": args.dtype} | ({"scheme": args.scheme} if args.scheme else {})
    shape |= {"pretrained": False} if args.model in ("distilbert", "resnet18") else {}
    model, inputs = loaded("quantized" if args.scheme else "at_precision", shape, "cpu")
    seconds, options = defaultdict(list), {"database": args.database} if args.database else {}

    def time_calls():
        torch.compiler.reset()
        compiled = torch.compile(model, backend="farm", options=options)
        for _ in range(3):
            compiled(*inputs)
        seconds.clear()
        for _ in range(args.calls):
            timed(compiled, seconds, "call")(*inputs)
        return np.array(seconds.pop("call"))

    with patch("farm.compiler.executor.executor._run_steps", timed(_run_steps, seconds, "steps")):
        calls = time_calls()
    outside = 1e6 * statistics.median(calls - np.reshape(seconds["steps"], (args.calls, -1)).sum(1))
    print(f"{args.model}: {1e6 * statistics.median(calls):.0f} µs a call, and {outside:.0f} µs outside the kernels")
    time_steps(seconds)
    time_calls()
    rows = [(len(x) // args.calls, 1e6 * statistics.median(x), label) for label, x in seconds.items()]
    for count, each, label in sorted(rows, key=lambda row: -row[0] * row[1]):
        print(f"{count * each:8.0f} µs = {count:2} x {each:6.1f}  {label}")


if __name__ == "__main__":
    main()
