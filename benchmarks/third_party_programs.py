"""Holds the programs that third_party_kernels.py runs. They do not import the farm.

With a name alone, one step of that program runs. With `stock` or `farm` after it, the step is measured too.
"""

import json
import os
import sys
import time
from contextlib import contextmanager

import torch
import triton

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
TOKENS = 64 if INTERPRETED else 8192


def random(*shape, dtype=torch.float16 if INTERPRETED else torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def forward_and_backward(function, *inputs):
    """Returns a step that gives the function's output and its inputs' gradients."""
    inputs, gradient = [tensor.requires_grad_() for tensor in inputs], random(*inputs[0].shape)
    return lambda: [output := function(*inputs), *torch.autograd.grad(output, inputs, gradient)]


def liger_dyt():
    from liger_kernel.ops.dyt import LigerDyTFunction

    alpha = torch.full((1,), 0.5, device=DEVICE)
    return forward_and_backward(LigerDyTFunction.apply, random(TOKENS // 2, 4096), alpha, random(4096), random(4096))


def torchao_int8_matmul():
    from torchao.prototype.quantized_training.int8_mm import scaled_int8_mm, scaled_int8_mm_cuda

    m, n = TOKENS // 8, TOKENS // 2
    a, b = (torch.randint(-128, 128, (rows, n), dtype=torch.int8, device=DEVICE) for rows in (m, n))
    scales = random(m) / 64, random(n) / 64
    multiply = scaled_int8_mm if not INTERPRETED else scaled_int8_mm_cuda
    return lambda: [multiply(a, b.t(), *scales)]


def fla_rms_norm():
    from fla.modules.norm.layernorm import rms_norm

    return forward_and_backward(lambda x, weight: rms_norm(x, weight, None), random(TOKENS, 2048), random(2048))


def fla_l2_norm():
    from fla.modules.norm.l2norm import l2norm

    x = random(TOKENS, 8, 128)
    return lambda: [l2norm(x)]


def fla_chunk_output():
    from fla.ops.common.chunk_o import chunk_fwd_o

    heads = 1 if INTERPRETED else 16
    q, k, v = (random(1, TOKENS, heads, 128) for _ in range(3))
    states = random(1, TOKENS // 64, heads, 128, 128)
    gates = torch.nn.functional.logsigmoid(random(1, TOKENS // 64, 64, heads, dtype=torch.float32) + 3)
    decay = gates.cumsum(2).flatten(1, 2)
    return lambda: [chunk_fwd_o(q=q, k=k, v=v, h=states, g=decay, scale=128**-0.5, chunk_size=64)]


def fla_cumsum():
    from fla.ops.utils.cumsum import chunk_local_cumsum

    gates = torch.nn.functional.logsigmoid(random(1, TOKENS, 8, 128))
    return lambda: [chunk_local_cumsum(gates, chunk_size=64)]


@contextmanager
def timed_launches(kind):
    """Yields a dict that fills with the arguments and the seconds of the last launch of each kernel of this class."""
    seen, run = {}, kind.run

    def timed_run(kernel, *args, **kwargs):
        began = synchronized_clock()
        result = run(kernel, *args, **kwargs)
        seen[kernel] = args, kwargs, synchronized_clock() - began
        return result

    kind.run = timed_run
    try:
        yield seen
    finally:
        kind.run = run


def synchronized_clock():
    if not INTERPRETED:
        torch.cuda.synchronize()
    return time.perf_counter()


def microseconds(kernel, args, kwargs):
    """Times a launch on the config that the autotuner chose."""

    def launch():
        kernel.fn.run(*args, **kwargs, **kernel.best_config.all_kwargs())

    if INTERPRETED:
        began = time.perf_counter()
        launch()
        return 1e6 * (time.perf_counter() - began)
    return 1000 * triton.testing.do_bench(launch, rep=200, return_mode="median")


def measure(step, name, side):
    """Times the first call, prints "ready", and waits for a line of input before it times the kernels.

    The stock side saves its outputs, and the farm's side reports its error against them.
    """
    with timed_launches(triton.runtime.Autotuner) as launches:
        outputs = [output.detach().float().cpu() for output in step()]
    if side == "stock":
        torch.save(outputs, f"{name}.pt")
    pairs = zip(outputs, torch.load(f"{name}.pt"), strict=True)
    error = max(float((ours - stock).norm() / stock.norm()) for ours, stock in pairs)
    print("ready", flush=True)
    input()
    if side == "stock":
        for kernel in launches:
            kernel.cache.clear()
        step()
    results = {
        kernel.base_fn.__name__: {
            "first_call": seconds,
            "microseconds": microseconds(kernel, args, kwargs),
            "config": kernel.best_config.all_kwargs(),
            "is_own": kernel.best_config in kernel.configs,
            "benchmarked": hasattr(kernel, "configs_timings"),
            "error": error,
        }
        for kernel, (args, kwargs, seconds) in launches.items()
    }
    print(json.dumps(results))


if __name__ == "__main__":
    if INTERPRETED:  # Triton has no benchmark of its own without a GPU
        triton.runtime.Autotuner.do_bench = staticmethod(lambda call, quantiles: [0.0] * 3)
    torch.manual_seed(0)
    step = globals()[sys.argv[1]]()
    measure(step, *sys.argv[1:]) if sys.argv[2:] else step()
