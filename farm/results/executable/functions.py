"""Turns a program's kernels into functions that Relax can call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tvm_ffi
from tvm import ir, s_tir, tirx

from farm.compiler.executor.kernels import takes_template
from farm.compiler.graph.kernel import FusedKernel, parameter_shape
from farm.compiler.graph.nodes import Shape
from farm.compiler.graph.per_item import PerItem, per_item
from farm.compiler.graph.sizes import UndecidedSizeError
from farm.compiler.graph.streamed import is_streamed
from farm.compiler.tir.build import Packer
from farm.compiler.tir.packing import Scheduled
from farm.errors import InputError
from farm.hardware.classes import HardwareClass

_OPAQUE = 8  # the op_pattern that keeps Relax from fusing a kernel with others


class KernelFunction(NamedTuple):
    """Holds a kernel's function, and by the index of the input, what packs each of its weights."""

    func: tirx.PrimFunc
    packers: dict[int, Packer]


def item_form(kernel: FusedKernel, hardware: HardwareClass) -> PerItem | None:
    """Returns the kernel for one image, if its function is to loop over the batch. A GPU's template takes any batch."""
    takes_any_batch = hardware.kind == "cuda" and (is_streamed(kernel) or takes_template(kernel, hardware))
    return None if takes_any_batch else per_item(kernel)


def kernel_function(
    kernel: FusedKernel, batched: PerItem | None, schedule: Callable[[FusedKernel], Scheduled]
) -> KernelFunction:
    """Returns the function, which takes the kernel's variables and then buffers of its `buffer_shapes`.

    Raises InputError if the kernel has no form for run-time sizes.
    """
    try:
        func, packs = schedule(batched.kernel if batched else kernel)
    except UndecidedSizeError as error:
        raise InputError(f"{kernel.name} has no TVM form for a range of sizes: {error}") from error
    func = _for_each_item(_in_root_block(func), batched.steps) if batched else func
    return KernelFunction(for_relax(func), {n: _host_packer(pack) for n, pack in packs.items()})


def for_relax(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Marks a scheduled function so that Relax's passes leave it as it is."""
    func = _in_root_block(func).without_attr("global_symbol").without_attr("layout_free_buffers")
    return func.with_attrs({"tirx.is_scheduled": True, "op_pattern": _OPAQUE})


def buffer_shapes(kernel: FusedKernel, batched: PerItem | None) -> list[Shape]:
    """Returns the shapes in which the kernel's function takes its inputs, and then those of its outputs."""
    own = batched.kernel if batched else kernel
    shapes = [*map(parameter_shape, own.inputs), *(node.shape or (1,) for node in own.outputs)]
    if not batched:
        return shapes
    count: Any = kernel.variables[0]
    return [(count, *shape) if step else shape for shape, step in zip(shapes, batched.steps, strict=True)]


def _for_each_item(func: tirx.PrimFunc, steps: list[int]) -> tirx.PrimFunc:
    """Puts a loop over a batch around the function for one item. Each buffer with a step gains a first axis."""
    count, item = tirx.Var("count", "int32"), tirx.Var("item", "int32")
    whole = {
        buffer: tirx.decl_buffer((count, *buffer.shape), buffer.dtype, buffer.name)
        for buffer, step in zip(func.params, steps, strict=True)
        if step
    }

    def load(x: ir.TensorLoad) -> Any:
        return tirx.BufferLoad(whole[x.source], [item, *x.indices]) if x.source in whole else x

    def store(x: tirx.BufferStore) -> Any:
        return tirx.BufferStore(whole[x.buffer], x.value, [item, *x.indices]) if x.buffer in whole else x

    def region(x: ir.TensorRegion) -> Any:
        row = ir.Range.from_min_extent(item, 1)
        return tirx.BufferRegion(whole[x.source], [row, *x.region]) if x.source in whole else x

    changes = [(ir.TensorLoad, load), (tirx.BufferStore, store), (ir.TensorRegion, region)]
    loop = tirx.For(item, 0, count, tirx.ForKind.SERIAL, tvm_ffi.structural_map(func.body, changes, order="post"))
    return tirx.PrimFunc([count, *(whole.get(x, x) for x in func.params)], loop, attrs=func.attrs)


def _in_root_block(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Gives the function a root block, which Relax's passes expect. A hand-scheduled kernel has only loops."""
    if isinstance(func.body, s_tir.SBlockRealize):
        return func
    return func.with_body(s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", func.body)))


def _host_packer(pack: tirx.PrimFunc) -> Packer:
    """Builds a packing function as serial code for this CPU, which may lack the model's device or instructions."""

    def serial(loop: tirx.For) -> tirx.For:
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    plain = tvm_ffi.structural_map(pack, (tirx.For, serial), order="post")
    return Packer.of(pack, tirx.build(plain, "llvm"))
