"""Estimates a function's arithmetic and memory traffic, for its roofline."""

import math

import torch
from tvm import IRModule
from tvm.s_tir.analysis import estimate_tir_flops
from tvm.tirx import PrimFunc

from farm.compiler.tir.dataflow import Dataflow
from farm.records.types import Work


def work_of(func: PrimFunc) -> Work:
    """Counts each input as read once and each output as written once. The largest input gives the dtype."""
    flops, flow = int(estimate_tir_flops(IRModule({"main": func}))), Dataflow(func)
    counts = [math.prod(int(extent) for extent in param.shape) for param in func.params]
    dtypes = [str(param.dtype) for param in func.params]
    # A gather reads only a few rows of its table, so no input counts for more elements than this.
    most = max(flops, *(counts[index] for index in flow.outputs))
    moved = sum(min(counts[n], most) * getattr(torch, dtypes[n]).itemsize for n in (*flow.inputs, *flow.outputs))
    return {"flops": flops, "bytes": moved, "dtype": dtypes[max(flow.inputs or flow.outputs, key=counts.__getitem__)]}
