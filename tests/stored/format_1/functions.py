"""A TIR function of its shape, and what it should compute."""

import torch
from tvm import te


def rms_norm(rows, width):
    x, weight = te.placeholder((rows, width), name="x"), te.placeholder((width,), name="weight")
    k = te.reduce_axis((0, width), "k")
    squares = te.compute((rows,), lambda i: te.sum(x[i, k] * x[i, k], k), "squares")
    scale = te.compute((rows,), lambda i: te.rsqrt(squares[i] / width + 1e-6), "scale")
    y = te.compute((rows, width), lambda i, j: x[i, j] * scale[i] * weight[j], "y")
    return te.create_prim_func([x, weight, y])


def expected_rms_norm(x, weight):
    return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)
