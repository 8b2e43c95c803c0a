"""Schedules and builds the fused kernels of a graph."""

from functools import lru_cache

from tvm.target import Target

from farm.canonical import digest
from farm.compiler.executor.code_cache import cached_function, machine_key
from farm.compiler.executor.tilings import BuiltByRows
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.per_item import WINDOWS, PerItem, per_item
from farm.compiler.graph.primfunc import prim_func
from farm.compiler.graph.program import Program
from farm.compiler.graph.streamed import is_streamed
from farm.compiler.schedules import default_schedule
from farm.compiler.schedules.cpu.machine import CpuSpec
from farm.compiler.templates import gpu_attention
from farm.compiler.templates.attention import attention_functions
from farm.compiler.templates.choice import template_for
from farm.compiler.templates.row_passes import row_passes_function
from farm.compiler.templates.streaming.function import streaming_function
from farm.compiler.tir.build import BuiltFunction, apply_trace
from farm.compiler.tir.packing import Scheduled, split
from farm.compiler.tir.targets import target_for
from farm.compiler.tir.toolchain import target_config
from farm.compiler.tir.workloads import normalized
from farm.hardware.classes import HardwareClass
from farm.records.types import Candidate


def is_buildable(kernel: FusedKernel, hardware: HardwareClass) -> bool:
    """Says whether the kernel has a TVM form at its sizes. Few products and windows have one for run-time sizes."""
    if hardware.kind == "cuda" and kernel.output.kind == "attention":
        return gpu_attention.suits(kernel, hardware.capability)
    if not kernel.variables or looped_form(kernel, hardware.kind) or (hardware.kind == "cuda" and is_streamed(kernel)):
        return True
    return takes_template(kernel, hardware) or not any(x.name in ("matmul", *WINDOWS) for x in kernel.nodes)


def needs_pytorchs_attention(program: Program, hardware: HardwareClass) -> bool:
    """Says whether the program has attention that no fused kernel of ours computes."""
    kept = (step for step in program.steps if "attention" in step.name)
    return any(not isinstance(step, FusedKernel) or not is_buildable(step, hardware) for step in kept)


def looped_form(kernel: FusedKernel, device: str) -> PerItem | None:
    """Returns the kernel for one image, if the executor is to call that for each. A GPU would be mostly idle."""
    return per_item(kernel) if device == "cpu" else None


def takes_template(kernel: FusedKernel, hardware: HardwareClass) -> bool:
    """Says whether a template computes the kernel where no winner does."""
    template = template_for(kernel, hardware)
    return bool(template and template.serves_untuned)


def schedule_kernel(
    kernel: FusedKernel, candidate: Candidate | None, hardware: HardwareClass, *, asserts: bool = False
) -> Scheduled:
    """Schedules the kernel with a candidate's trace or template, or else in the way that serves untuned.

    If it `asserts`, a GPU's lookup fails on an index out of range. Otherwise the caller has to check the indices.
    """
    kernel, target = kernel.generic if kernel.variables else kernel, target_for(hardware)
    if hardware.kind == "cuda" and not candidate and is_streamed(kernel):
        return streaming_function(kernel, hardware.capability, asserts=asserts), {}
    if hardware.kind == "cuda" and kernel.output.kind == "attention":
        return gpu_attention.gpu_attention_function(kernel, hardware.capability), {}
    if kernel.output.kind == "attention":
        return attention_functions(kernel, CpuSpec.of(target))
    if kernel.also_stored:
        return row_passes_function(kernel, CpuSpec.of(target)), {}
    template = template_for(kernel, hardware)
    if template and ("template" in candidate if candidate else template.serves_untuned):
        return template.functions(candidate or template.default)
    func = prim_func(kernel, hardware.kind)
    if kernel.is_hand_scheduled:
        return func, {}
    if candidate:
        return apply_trace(func, candidate, target)
    return split(default_schedule(normalized(func), target).mod["main"])


def build_target(hardware: HardwareClass, opt_level: int | None) -> Target:
    """Returns the class's target, at LLVM's `opt_level`. TVM's own passes over scheduled functions have no levels."""
    target = target_for(hardware)
    if opt_level is None:
        return target
    config = target_config(hardware)
    (config if hardware.kind == "cpu" else config["host"])["opt-level"] = opt_level
    return Target(config)


def compile_kernel(
    kernel: FusedKernel, candidate: Candidate | None, hardware: HardwareClass, opt_level: int | None
) -> BuiltFunction:
    """Builds a kernel for this process, or returns an earlier build of an equal one, from memory or from disk.

    Its `main` takes the variables, the inputs, the outputs, and then the scratch buffers. Of a kernel with a
    `looped_form`, this builds the form for one item. A dense kernel's candidate may hold several `tilings`, and the
    numbers of rows at which it `cuts` between them.
    """
    if candidate and "cuts" in candidate:
        builds = [compile_kernel(kernel, x, hardware, opt_level) for x in candidate["tilings"]]
        return BuiltByRows.join(kernel, candidate["cuts"], builds)
    kernel = batched.kernel if (batched := looped_form(kernel, hardware.kind)) else kernel
    trace = digest(candidate)
    cached = _cache_entry(kernel.key, trace, hardware, opt_level)
    if not cached:
        target = build_target(hardware, opt_level)

        def build() -> BuiltFunction:
            return BuiltFunction.from_scheduled(
                schedule_kernel(kernel, candidate, hardware, asserts=True),
                target,
                checks_arguments=False,  # Dynamo's guards have checked them
                # TVM's own workspace pool knows no streams, and may free what a CUDA graph still points at.
                takes_scratch=hardware.kind == "cuda",
            )

        cached.append(cached_function(["fused kernel", kernel.key, trace, machine_key(hardware, target)], build))
    return cached[0]


@lru_cache(maxsize=1024)
def _cache_entry(*key: object) -> list[BuiltFunction]:
    """Returns the list that holds the build for `key`, which is empty until the caller fills it.

    Graphs and input shapes share kernels. The key holds digests, not the kernel, so that it keeps no graph alive.
    """
    return []
