"""Spreads a stage's loops over threads and vectors, for all the CUDA schedules."""

from collections.abc import Sequence
from typing import Any

from tvm import ir, tirx
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV
from tvm.sym import Analyzer

from farm.compiler.schedules.arithmetic import largest_divisor
from farm.compiler.schedules.stages import BlockStage, item_bytes, position
from farm.compiler.tir.dataflow import find

WARP = 32
# Targets do not state this number, so it is an H100's. It only steers choices such as between large and small tiles.
MULTIPROCESSORS = 132
VECTOR_BYTES = 16
_VECTOR_DTYPES = {"float16", "float32", "int8", "int32"}


def bind_grid(sch: Schedule, loops: Sequence[LoopRV], threads: int = 256, width: int = 1) -> LoopRV:
    """Gives each thread `width` consecutive iterations of the loops, and returns the loop over threads."""
    fused = sch.fuse(*loops)
    if width > 1:
        block, thread, lane = sch.split(fused, [None, threads, width])
        sch.vectorize(lane)
    else:
        block, thread = sch.split(fused, [None, threads])
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    return thread


def bind_cooperatively(
    sch: Schedule, loops: Sequence[LoopRV], threads: tuple[int, int], width: int, *, unroll: int | None = None
) -> None:
    """Shares the loops among all the (y, x) threads of a thread block, in vectors of `width` elements.

    Each thread's iterations are unrolled fully, or at most `unroll` times.
    """
    iteration, y, x, lane = sch.split(sch.fuse(*loops), [None, *threads, width])
    if unroll is not None:
        _, iteration = sch.split(iteration, [None, largest_divisor(int(sch.get(iteration).extent), unroll)])
    sch.unroll(iteration)
    sch.bind(y, "threadIdx.y")
    sch.bind(x, "threadIdx.x")
    if width > 1:
        sch.vectorize(lane)


def vector_width(stage: BlockStage, axis: int = -1) -> int:
    """Returns the most elements along an axis that every access of an element-wise stage can move as an aligned vector.

    Nothing later checks this, and a misaligned vector is a fault on the device.
    """
    store = stage.block.body
    accesses = [(load.source, load.indices) for load in stage.loads] + [(store.buffer, store.indices)]
    dtypes = {str(buffer.dtype) for buffer, _ in accesses}
    if not dtypes <= _VECTOR_DTYPES or (len(dtypes) > 1 and "int8" in dtypes):
        return 1
    width = VECTOR_BYTES // max(item_bytes(buffer) for buffer, _ in accesses)
    # TVM's CUDA back end computes on four lanes at most; it can only move more, or fill them with a float.
    if not (stage.is_copy or (stage.is_padding and "int8" not in dtypes)):
        width = min(width, 4)
    while width > 1 and not (stage.extents[axis] % width == 0 and _aligned(stage, axis, width, accesses)):
        width //= 2
    return width


def _aligned(stage: BlockStage, axis: int, width: int, accesses: list[tuple[ir.Var, Any]]) -> bool:
    """Says whether each access reads one element for all `width` lanes, or consecutive ones from an aligned offset."""
    iterators, analyzer = stage.block.iter_vars, Analyzer()
    moving = iterators[axis].var
    vector, lane = (tirx.Var(name, moving.ty.dtype) for name in ("vector", "lane"))
    for variable, extent in ((vector, stage.extents[axis] // width), (lane, width)):
        analyzer.bind(variable, ir.Range(tirx.const(0, moving.ty.dtype), tirx.const(extent, moving.ty.dtype)))
    for iterator in iterators:
        analyzer.bind(iterator.var, vector * width + lane if iterator.var.same_as(moving) else iterator.dom)

    def varies(expression: Any) -> bool:
        return position(lane, find(analyzer.simplify(expression), ir.Var)) is not None

    for buffer, indices in accesses:
        offset = tirx.const(0, moving.ty.dtype)
        for index, extent in zip(indices, buffer.shape, strict=True):
            offset = offset * extent + index
        if varies(offset) and (varies(offset - lane) or not analyzer.can_prove((offset - lane) % width == 0)):
            return False
    return True
