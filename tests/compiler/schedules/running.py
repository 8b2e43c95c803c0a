"""Runs a schedule against the unscheduled function."""

import json

import numpy as np
import tvm
from tvm import s_tir

from farm.compiler.tir.targets import pass_context


def replay(trace, func):
    """Replays a trace as a database does: through JSON text, onto a fresh copy of the function."""
    sch = s_tir.Schedule(s_tir.renew_defs(func))
    text = json.dumps(trace.as_json(), default=lambda constant: constant.value)
    s_tir.Trace.apply_json_to_schedule(json.loads(text), sch)
    return sch


def arguments(func):
    """Returns fixed random arrays. The output gets them too, so that an element left unwritten shows."""
    random, arrays = np.random.default_rng(0), []
    for buffer in func.params:
        shape, dtype = [int(n) for n in buffer.shape], str(buffer.dtype)
        values = random.normal(size=shape) if "float" in dtype else random.integers(-60, 60, shape)
        arrays.append(np.asarray(values > 0 if dtype == "bool" else values).astype(dtype))
    return arrays


def run(func, target, device=None):
    tensors = [tvm.runtime.tensor(array, device or tvm.cpu()) for array in arguments(func)]
    with tvm.target.Target(target), pass_context():
        tvm.tirx.build(func, target)(*tensors)
    return [tensor.numpy() for tensor in tensors]


def assert_close(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        tolerance = {"float16": 4e-3, "float32": 2e-4}.get(wanted.dtype.name, 0)
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same_output(scheduled, func, target):
    assert_close(run(scheduled, target), run(func, "llvm"))
