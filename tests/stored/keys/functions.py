"""A TIR function with the helpers that an entry may name. Their text is part of a check digest."""

import torch
from tvm import te


def row_sums(rows, width):
    x, k = te.placeholder((rows, width), name="x"), te.reduce_axis((0, width), "k")
    return te.create_prim_func([x, te.compute((rows,), lambda i: te.sum(x[i, k], k), "sums")])


def expected_row_sums(x):
    return x.sum(1)


def ones(rows, width):
    return [torch.ones(rows, width)]
