"""From a kernel and a schedule to machine code."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.target import Target

from farm.canonical import digest
from farm.compiler.executor.memory import mapped
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.primfunc import prim_func
from farm.compiler.schedules import default_schedule
from farm.compiler.tir.build import Layout
from farm.compiler.tir.packing import split
from farm.compiler.tir.targets import pass_context, target_for
from farm.compiler.tir.toolchain import target_config
from farm.compiler.tir.traces import replay
from farm.compiler.tir.workloads import normalized
from farm.hardware.classes import HardwareClass
from farm.records.types import Candidate


@dataclass(frozen=True)
class Packer:
    key: int  # equal where the layouts are
    layout: Layout
    function: Any

    def __call__(self, weight: torch.Tensor) -> torch.Tensor:
        packed = mapped(*self.layout, weight.device)
        self.function(weight, packed)
        return packed


@dataclass(frozen=True)
class CompiledKernel:
    function: Any  # takes the inputs, the output, and then the scratch buffers
    packers: dict[int, Packer]  # by parameter
    scratch: list[Layout]


def scheduled(
    kernel: FusedKernel, candidate: Candidate | None, hardware: HardwareClass
) -> tuple[tirx.PrimFunc, dict[int, tirx.PrimFunc]]:
    """The kernel under a tuned schedule, or else the default one, and the functions that pack its weights."""
    func, target = prim_func(kernel, hardware.kind), target_for(hardware)
    if kernel.is_hand_scheduled:
        return func, {}
    schedule = replay(func, candidate, target) if candidate else default_schedule(normalized(func), target)
    return split(schedule.mod["main"])


def build_target(hardware: HardwareClass, opt_level: int | None) -> Target:
    """`opt_level` is LLVM's. TVM's own passes over scheduled functions have no levels."""
    target = target_for(hardware)
    if opt_level is None:
        return target
    config = target_config(hardware)
    (config if hardware.kind == "cpu" else config["host"])["opt-level"] = opt_level
    return Target(config)


def compile_kernel(
    kernel: FusedKernel, candidate: Candidate | None, hardware: HardwareClass, opt_level: int | None
) -> CompiledKernel:
    cell = _cell(kernel.key, digest(candidate), hardware, opt_level)
    if not cell:
        cell.append(_compile(kernel, candidate, hardware, opt_level))
    return cell[0]


@lru_cache(maxsize=1024)
def _cell(*_: object) -> list[CompiledKernel]:
    """Graphs and shapes share kernels. The cache is keyed by digests, so that it keeps no graph alive."""
    return []


def _compile(
    kernel: FusedKernel, candidate: Candidate | None, hardware: HardwareClass, opt_level: int | None
) -> CompiledKernel:
    main, packs = scheduled(kernel, candidate, hardware)
    main, scratch = _with_scratch_parameters(main) if hardware.kind == "cuda" else (main, [])
    target = build_target(hardware, opt_level)
    with target, pass_context(checks_arguments=False):  # Dynamo's guards have checked them
        module = tirx.build(tvm.IRModule({"main": main} | {f"pack_{n}": pack for n, pack in packs.items()}), target)
    packers = {
        n: Packer(tvm_ffi.structural_hash(pack), Layout.of(pack.params[1]), module[f"pack_{n}"])
        for n, pack in packs.items()
    }
    return CompiledKernel(module["main"], packers, scratch)


def _with_scratch_parameters(func: tirx.PrimFunc) -> tuple[tirx.PrimFunc, list[Layout]]:
    """TVM's own workspace pool knows no streams, and may free what a CUDA graph still points at."""
    if not isinstance(func.body, s_tir.SBlockRealize):
        return func, []
    root = func.body.block
    lifted = [buffer for buffer in root.alloc_buffers if buffer.scope() == "global"]
    kept = [buffer for buffer in root.alloc_buffers if buffer.scope() != "global"]
    block = s_tir.SBlock([], [], [], "root", root.body, alloc_buffers=kept, annotations=root.annotations)
    body = s_tir.SBlockRealize([], True, block)
    return tirx.PrimFunc([*func.params, *lifted], body, attrs=func.attrs), [Layout.of(buffer) for buffer in lifted]
