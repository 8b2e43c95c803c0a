"""A program with a Triton kernel, a graph for Inductor and other work."""

import time

import torch
import triton
import triton.language as tl


def untimeable(call, quantiles):
    raise AssertionError("a config was timed")


@triton.autotune([triton.Config({"BLOCK": n}) for n in (16, 32)], key=[], reset_to_zero=["total"], do_bench=untimeable)
@triton.jit
def count(x, total, N, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + at, at < N, 0)))


def report_search(graph):
    print("searching:", torch._inductor.config.max_autotune)


def product(x, y):
    return x @ y


if __name__ == "__main__":
    total = torch.full((1,), 7.0)
    compiled = torch.compile(product, options={"max_autotune": True, "post_grad_custom_pre_pass": report_search})
    for _ in range(3):
        count[lambda meta: (triton.cdiv(40, meta["BLOCK"]),)](torch.ones(40), total, 40)
        compiled(torch.ones(256, 256), torch.ones(256, 256))
        time.sleep(0.05)
    print("total:", total.item())
