"""A Triton kernel for each kind of entry. As a program, it makes the launch that is captured."""

import torch
import triton
import triton.language as tl

FACTOR = tl.constexpr(3)


@triton.jit
def scaled(value):
    return value * FACTOR


@triton.autotune([triton.Config({"BLOCK": block}) for block in (2048, 16384, 262144)], key=["N"])
@triton.jit
def scale(x, y, N, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, scaled(tl.load(x + at, at < N)), at < N)


@triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 32, 128)], key=["N"])
@triton.jit
def add(x, y, out, N, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < N) + tl.load(y + at, at < N), at < N)


@triton.jit
def negate(x, y, N, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, -tl.load(x + at, at < N), at < N)


def ramp(device, n):
    return torch.arange(n, device=device) / 4


def run_scale(device, n):
    y = torch.empty(n, device=device)
    scale[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](ramp(device, n), y, n)
    return y


def expected_scale(device, n):
    return 3 * ramp(device, n)


def run_add(device, n):
    out = torch.empty(n, device=device)
    add[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](ramp(device, n), torch.ones(n, device=device), out, n)
    return out


def run_negate(device, n):
    y = torch.empty(n, device=device)
    negate[(triton.cdiv(n, 64),)](ramp(device, n), y, n, BLOCK=64)
    return y


def run_hosted(device, n, config):
    y, block = torch.empty(n, device=device), config["BLOCK"] if config else 16
    negate[(triton.cdiv(n, block),)](ramp(device, n), y, n, BLOCK=block)
    return y


if __name__ == "__main__":
    run_add("cpu", 100)
