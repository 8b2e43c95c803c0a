"""RMS normalisation, a few rows to a program."""

import torch
import triton
import triton.language as tl

EPSILON = 1e-6


@triton.autotune(
    configs=[triton.Config({"ROWS": rows}, num_warps=warps) for rows, warps in [(1, 4), (1, 8), (4, 8)]],
    key=["TOKENS", "HIDDEN"],
)
@triton.heuristics({"WIDTH": lambda args: triton.next_power_of_2(args["HIDDEN"])})
@triton.jit
def rms_norm_kernel(x, weight, out, epsilon, TOKENS, HIDDEN, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    places = rows[:, None] * HIDDEN + columns[None, :]
    inside = (rows[:, None] < TOKENS) & (columns[None, :] < HIDDEN)
    values = tl.load(x + places, mask=inside, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1) / HIDDEN + epsilon)
    result = values * scale[:, None] * tl.load(weight + columns, mask=columns < HIDDEN)[None, :]
    tl.store(out + places, result.to(out.dtype.element_ty), mask=inside)


def rms_norm(x, weight):
    out = torch.empty_like(x)
    rms_norm_kernel[lambda meta: (triton.cdiv(len(x), meta["ROWS"]),)](x, weight, out, EPSILON, *x.shape)
    return out


def operands(device, tokens, hidden):
    return torch.randn(tokens, hidden, device=device).half(), torch.randn(hidden, device=device).half()


def run_rms_norm(device, tokens, hidden):
    return rms_norm(*operands(device, tokens, hidden))


def expected_rms_norm(device, tokens, hidden):
    x, weight = operands(device, tokens, hidden)
    return torch.nn.functional.rms_norm(x.float(), (hidden,), weight.float(), EPSILON)
