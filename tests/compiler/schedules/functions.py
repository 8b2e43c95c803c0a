"""Defines small functions of every structure that the schedules know, and some that they do not."""

from tvm import te, topi
from tvm.script import tirx as T

from farm.compiler.graph.elementary import ElementaryFunctions


def tensor(*shape, dtype="float32"):
    return te.placeholder(shape, dtype)


def function(*tensors, weights=(), indices=None):
    return te.create_prim_func(tensors, indices).with_attr("layout_free_buffers", list(weights))


def product(a, w, accumulator, transposed=True):
    k = te.reduce_axis((0, a.shape[-1]))

    def element(*i):
        right = w(*i[: len(w.shape) - 2], *((i[-1], k) if transposed else (k, i[-1])))
        return te.sum(a(*i[:-1], k).astype(accumulator) * right.astype(accumulator), k)

    return te.compute((*a.shape[:-1], w.shape[-2 if transposed else -1]), element, "product")


def dense(m, n, k, dtype="float32", weight=True, transposed=True, activation=topi.nn.relu, indices=None):
    a, bias = tensor(1, m, k, dtype=dtype), tensor(n)
    w = tensor(*((n, k) if transposed else (k, n)), dtype=dtype)
    out = activation(topi.add(product(a, w, "float32", transposed), bias)).astype(dtype)
    return function(a, w, bias, out, weights=[1] * weight, indices=indices)


def gelu(x):
    return x * (topi.fast_erf(x * 0.5**0.5) * 0.5 + 0.5)


def gated_dense(m, n, k):
    """Returns a dense layer with a SiLU and a gate, as the lowering writes it for a decoder."""
    a, w, gate = tensor(m, k), tensor(n, k), tensor(m, n)
    sums = product(a, w, "float32")
    out = te.compute((m, n), lambda *i: ElementaryFunctions("cpu").silu(sums(*i)) * gate(*i))
    return function(a, w, gate, out, weights=[1])


def quantized_dense(m, n, k, dtype="uint8"):
    a, w = tensor(m, k, dtype=dtype), tensor(n, k, dtype="int8")
    return function(a, w, product(a, w, "int32"), weights=[1])


def batch_matmul(b, m, n, k, transposed=True, dtype="float32"):
    x, y = tensor(2, b, m, k, dtype=dtype), tensor(2, b, *((n, k) if transposed else (k, n)), dtype=dtype)
    return function(x, y, product(x, y, "float32", transposed))


def split_heads():
    a, w = tensor(1, 20, 32), tensor(48, 32)
    heads = topi.transpose(topi.reshape(product(a, w, "float32"), (1, 20, 3, 16)), (0, 2, 1, 3))
    return function(a, w, heads, weights=[1])


def shared_weight():
    a, w = tensor(12, 32), tensor(32, 32)
    return function(a, w, product(topi.tanh(product(a, w, "float32")), w, "float32"), weights=[1])


def gated():
    a, up, gate = tensor(12, 32), tensor(40, 32), tensor(40, 32)
    out = topi.multiply(product(a, up, "float32"), topi.sigmoid(product(a, gate, "float32")))
    return function(a, up, gate, out, weights=[1, 2])


def attention():
    q, k, v = (tensor(2, 19, 16) for _ in range(3))
    return function(q, k, v, product(topi.nn.softmax(product(q, k, "float32")), v, "float32", transposed=False))


def conv(size, channels, filters, kernel=3, stride=1, dilation=1, groups=1, layout="NHWC", batch=1, dtype="float32"):
    x = tensor(*({"N": batch, "C": channels}.get(axis, size) for axis in layout), dtype=dtype)
    w = tensor(filters, channels // groups, kernel, kernel, dtype="int8" if dtype == "uint8" else dtype)
    accumulator = "int32" if dtype == "uint8" else "float32"
    out = topi.nn.conv(x, w, stride, kernel // 2, dilation, groups, layout, "OIHW", accumulator)
    bias = tensor(*(filters if axis == "C" else 1 for axis in layout), dtype=accumulator)
    return function(x, w, bias, topi.nn.relu(topi.add(out, bias)), weights=[1])


def unary(operator, *shape, dtype="float32"):
    x = tensor(*shape, dtype=dtype)
    return function(x, operator(x))


def pool(size, channels, kind="max", layout="NHWC"):
    shape = ({"N": 1, "C": channels}.get(axis, size) for axis in layout)
    return unary(lambda x: topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), kind, layout=layout), *shape)


def layer_norm(rows, width):
    x, scale, shift = tensor(1, rows, width), tensor(width), tensor(width)
    return function(x, scale, shift, topi.nn.layer_norm(x, scale, shift, [2]))


def rms_norm(rows, width):
    x, scale = tensor(1, rows, width), tensor(width)
    return function(x, scale, topi.nn.rms_norm(x, scale, [2]))


def gather():
    table, ids = tensor(50, 24), tensor(2, 9, dtype="int64")
    return function(table, ids, topi.take(table, ids, axis=0, mode="clip"))


def masked():
    x, mask = tensor(5, 37), tensor(5, 37, dtype="bool")
    return function(x, mask, topi.logical_and(topi.greater(x, 0.0), mask))


def two_outputs():
    a, w = tensor(12, 32), tensor(40, 32)
    sums = product(a, w, "float32")
    return function(a, w, sums, topi.nn.relu(sums), weights=[1])


@T.prim_func(s_tir=True)
def handwritten_matmul(
    a: T.Buffer((30, 20), "float32"), b: T.Buffer((30, 48), "float32"), c: T.Buffer((20, 48), "float32")
):
    for k, j, i in T.grid(30, 48, 20):
        with T.sblock("c"):
            vk, vj, vi = T.axis.remap("RSS", [k, j, i])
            with T.init():
                c[vi, vj] = T.float32(1)
            c[vi, vj] = a[vk, vi] * b[vk, vj] + c[vi, vj]


@T.prim_func(s_tir=True)
def in_place(x: T.Buffer((300, 70), "float32")):
    for i, j in T.grid(300, 70):
        with T.sblock("x"):
            vi, vj = T.axis.remap("SS", [i, j])
            x[vi, vj] = x[vi, vj] * T.float32(2)


@T.prim_func(s_tir=True)
def recurrence(x: T.Buffer((20001,), "float32")):
    for i in range(20000):
        with T.sblock("x"):
            vi = T.axis.scan(20000, i)
            x[vi + 1] = x[vi + 1] + x[vi] * T.float32(0.5)


@T.prim_func(s_tir=True)
def nested(x: T.Buffer((6, 50), "float32"), out: T.Buffer((6,), "float32")):
    for i in range(6):
        with T.sblock("start"):
            vi = T.axis.spatial(6, i)
            out[vi] = T.float32(0)
        for k in range(50):
            with T.sblock("add"):
                vi, vk = T.axis.remap("SR", [i, k])
                out[vi] = out[vi] + x[vi, vk]


@T.prim_func(s_tir=True)
def without_blocks(x: T.Buffer((64,), "float32"), out: T.Buffer((64,), "float32")):
    for i in range(64):
        out[i] = x[63 - i]


FUNCTIONS = {
    "two outputs": two_outputs,
    "handwritten matmul": lambda: handwritten_matmul,
    "in place": lambda: in_place,
    "recurrence": lambda: recurrence,
    "nested": lambda: nested,
    "without blocks": lambda: without_blocks,
    "running sum": lambda: unary(lambda x: topi.cumsum(x, 1), 5, 40),
    "pieces": lambda: unary(lambda x: topi.concatenate([topi.exp(x), topi.flip(x, 1)], 1), 50, 21),
    "group norm": lambda: unary(lambda x: topi.nn.group_norm(x, None, None, 4, 1, [2, 3]), 2, 8, 9, 20),
    "dense": lambda: dense(26, 96, 64, activation=gelu),
    "dense of primes": lambda: dense(37, 53, 29),
    "dense with 64-bit indices": lambda: dense(37, 53, 29, indices="int64"),
    "dense of one element": lambda: dense(1, 1, 1),
    "dense of one row": lambda: dense(1, 100, 64),
    "dense of one column": lambda: dense(40, 1, 64),
    "dense in half precision": lambda: dense(33, 40, 48, "float16"),
    "dense packed at run time": lambda: dense(31, 200, 40, weight=False),
    "matrix by vector": lambda: dense(1, 50, 77, weight=False),
    "quantized dense": lambda: quantized_dense(13, 40, 30),
    "attention scores": lambda: batch_matmul(3, 17, 32, 16),
    "attention values": lambda: batch_matmul(3, 17, 32, 19, transposed=False),
    "split heads": split_heads,
    "shared weight": shared_weight,
    "gated": gated,
    "attention": attention,
    "conv": lambda: conv(7, 16, 32, batch=2),
    "strided stem": lambda: conv(18, 3, 20, kernel=7, stride=2),
    "pointwise conv": lambda: conv(9, 16, 24, kernel=1, stride=2),
    "dilated NCHW conv": lambda: conv(10, 8, 16, dilation=2, layout="NCHW"),
    "grouped conv": lambda: conv(6, 16, 32, groups=4),
    "depthwise conv": lambda: conv(9, 20, 20, groups=20),
    "depthwise NCHW conv": lambda: conv(13, 4, 4, groups=4, layout="NCHW"),
    "max pool": lambda: pool(12, 32),
    "NCHW average pool": lambda: pool(21, 3, "avg", "NCHW"),
    "softmax": lambda: unary(topi.nn.softmax, 3, 50, 128),
    "softmax of a prime": lambda: unary(topi.nn.fast_softmax, 40, 197),
    "softmax over columns": lambda: unary(lambda x: topi.nn.softmax(x, 0), 19, 24),
    "layer norm": lambda: layer_norm(9, 768),
    "rms norm": lambda: rms_norm(9, 100),
    "sums of long columns": lambda: unary(lambda x: topi.sum(x, 0), 700, 3),
    "total": lambda: unary(topi.sum, 30, 50),
    "centred on the total": lambda: unary(lambda x: topi.subtract(x, topi.max(x, keepdims=True)), 30, 50),
    "minus the row sums of others": lambda: unary(lambda x: topi.subtract(x, topi.sum(x, 1)), 40, 40),
    "argmax": lambda: unary(lambda x: topi.argmax(x, 1), 7, 90, dtype="int32"),
    "transpose": lambda: unary(topi.transpose, 72, 100),
    "long map": lambda: unary(topi.tanh, 20011),
    "scalar": lambda: unary(topi.exp),
    "gather": gather,
    "masked": masked,
}
