"""Defines TIR functions as a user would write them, for `tir:` entries."""

import torch
from tvm import te
from tvm.script import tirx as T

SCALE = 2.0


def matmul(m, n, k, names=("A", "B", "C")):
    a, b = te.placeholder((m, k), name=names[0]), te.placeholder((k, n), name=names[1])
    r = te.reduce_axis((0, k))
    return te.create_prim_func([a, b, te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[r, j], r), name=names[2])])


def expected_matmul(a, b):
    return a @ b


def scaled_matmul(a, b):
    return expected_matmul(a, b) * SCALE


def transposed_matmul(a, b):
    return (a @ b).T


def identity_inputs(m, n, k):
    return torch.eye(m, k), torch.rand(k, n)


def not_a_function():
    return 3


@T.prim_func(s_tir=True)
def two_outputs(Low: T.Buffer((8,), "float32"), X: T.Buffer((8, 33), "float32"), Signs: T.Buffer((8, 33), "bool")):
    for i, k in T.grid(8, 33):
        with T.sblock("low"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Low[vi] = T.max_value("float32")
            Low[vi] = T.min(Low[vi], X[vi, vk])
    for i, j in T.grid(8, 33):
        with T.sblock("signs"):
            vi, vj = T.axis.remap("SS", [i, j])
            Signs[vi, vj] = X[vi, vj] > 0.0


@T.prim_func(s_tir=True)
def axpy(X: T.Buffer((100,), "float32"), Y: T.Buffer((100,), "float32")):
    for i in range(100):
        with T.sblock("axpy"):
            vi = T.axis.spatial(100, i)
            Y[vi] = Y[vi] + 2.0 * X[vi]


@T.prim_func(s_tir=True)
def gather(Table: T.Buffer((30,), "float32"), Rows: T.Buffer((64,), "int64"), Out: T.Buffer((64, 4), "float32")):
    for i, j in T.grid(64, 4):
        with T.sblock("gather"):
            vi, vj = T.axis.remap("SS", [i, j])
            Out[vi, vj] = Table[Rows[vi] * 4 + vj]


@T.prim_func(s_tir=True)
def log_ratio(X: T.Buffer((64,), "float32"), Y: T.Buffer((64,), "float32"), Z: T.Buffer((64,), "float32")):
    for i in range(64):
        with T.sblock("ratio"):
            vi = T.axis.spatial(64, i)
            Z[vi] = T.log(X[vi]) / T.sqrt(Y[vi] - 1.25)


@T.prim_func(s_tir=True)
def first_half(X: T.Buffer((16,), "float32"), Cache: T.Buffer((32,), "float32")):
    for i in range(16):
        with T.sblock("store"):
            vi = T.axis.spatial(16, i)
            Cache[vi] = X[vi]


@T.prim_func(s_tir=True)
def zeros(X: T.Buffer((16,), "float32"), Y: T.Buffer((16,), "float32")):
    for i in range(16):
        with T.sblock("zero"):
            vi = T.axis.spatial(16, i)
            Y[vi] = X[vi] - X[vi]


@T.prim_func(s_tir=True)
def symbolic(x: T.handle, y: T.handle, factor: T.float32):
    n = T.int32()
    X, Y = T.match_buffer(x, (n,), "float32"), T.match_buffer(y, (n,), "float32")
    for i in range(n):
        with T.sblock("scale"):
            vi = T.axis.spatial(n, i)
            Y[vi] = X[vi] * factor


@T.prim_func(s_tir=True)
def calls_python(X: T.Buffer((1,), "float32")):
    X[0] = T.float32(1)
    T.evaluate(T.call_packed("tvm_callback_cuda_compile", "x"))


def doubled(fault=None):
    """Returns Y = 2 X through a temporary, with one of the faults that a miscompiled kernel might have."""
    first, last = (15 if fault == stage else 16 for stage in ("stale", "unwritten"))

    @T.prim_func(s_tir=True)
    def func(X: T.Buffer((16, 1024), "float32"), Y: T.Buffer((16, 1024), "float32")):
        Twice = T.sblock_alloc_buffer((16, 1024), "float32")
        for i, j in T.grid(first, 1024):
            with T.sblock("twice"):
                vi, vj = T.axis.remap("SS", [i, j])
                Twice[vi, vj] = X[vi, vj] * 2.0
        for j, i in T.grid(1024, last):
            with T.sblock("copy"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = Twice[vi, vj]
        if fault == "harmful":
            X[3, 3] = T.float32(0)
        if fault == "overrun":
            Y[16, 0] = T.float32(0)

    return func
