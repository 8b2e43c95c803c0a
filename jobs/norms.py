"""Computes an RMS norm. The best tile depends on the shape: a program should take many short rows, or few long ones."""

import torch
import triton
import triton.language as tl

EPSILON = 1e-6
TILES = [(16, 256, 4), (4, 1024, 4), (1, 1024, 4), (1, 4096, 8)]  # BLOCK_ROWS, BLOCK_COLUMNS, num_warps


@triton.autotune(
    configs=[
        triton.Config({"BLOCK_ROWS": rows, "BLOCK_COLUMNS": columns}, num_warps=warps) for rows, columns, warps in TILES
    ],
    key=["rows", "columns"],
)
@triton.jit
def rms_norm_kernel(x, weight, y, rows, columns, epsilon, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    row = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    lane = tl.arange(0, BLOCK_COLUMNS)[None, :]
    squares = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, columns, BLOCK_COLUMNS):
        inside = (row < rows) & (start + lane < columns)
        values = tl.load(x + row * columns + start + lane, mask=inside, other=0).to(tl.float32)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares, axis=1) / columns + epsilon)[:, None]
    for start in range(0, columns, BLOCK_COLUMNS):
        inside = (row < rows) & (start + lane < columns)
        values = tl.load(x + row * columns + start + lane, mask=inside, other=0).to(tl.float32)
        weights = tl.load(weight + start + lane, mask=start + lane < columns, other=0).to(tl.float32)
        tl.store(y + row * columns + start + lane, (values * scale * weights).to(y.dtype.element_ty), mask=inside)


def rms_norm(x, weight):
    (rows, columns), y = x.shape, x.new_empty(x.shape)

    def grid(meta):
        return (triton.cdiv(rows, meta["BLOCK_ROWS"]),)

    rms_norm_kernel[grid](x.contiguous(), weight, y, rows, columns, EPSILON)
    return y


def operands(device, rows, columns):
    return torch.randn(rows, columns, device=device).half(), torch.randn(columns, device=device).half()


def run_rms_norm(device, rows, columns):
    return rms_norm(*operands(device, rows, columns))


def expected_rms_norm(device, rows, columns):
    x, weight = operands(device, rows, columns)
    return torch.nn.functional.rms_norm(x.float(), (columns,), weight.float(), EPSILON)
