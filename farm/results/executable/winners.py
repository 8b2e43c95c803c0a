"""Finds the winners of an executable's kernels, and schedules those of a range so that they share their weights."""

from farm.compiler.executor.kernels import schedule_kernel
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.schedules.cpu.machine import CpuSpec
from farm.compiler.templates.dense import default_tiling, dense_functions, dense_product
from farm.compiler.tir.packing import Scheduled
from farm.compiler.tir.targets import target_for
from farm.hardware.classes import HardwareClass
from farm.records.types import Candidate
from farm.results.executable.plan import Plan
from farm.runtime.backend.winners import ProgramWinners, TimedWinner


def look_up(plan: Plan, winners: ProgramWinners) -> tuple[dict[str, TimedWinner], list[FusedKernel]]:
    """Returns the kernels' winners, by `FusedKernel.key`, and the tunable kernels that lack one at some size."""
    if not plan.shapes.bounds:
        return winners.look_up(plan.parts[0].model.program)
    return {}, list({x.key: x for model in plan.graphs for x in model.program.kernels if x.is_tunable}.values())


def schedule_for_range(kernel: FusedKernel, candidate: Candidate | None, hardware: HardwareClass) -> Scheduled:
    """Schedules a kernel. On a CPU, every dense layer takes the template, which packs a weight alike for any rows."""
    if hardware.kind != "cpu" or not dense_product(kernel):
        return schedule_kernel(kernel, candidate, hardware)
    kernel, machine = kernel.generic if kernel.variables else kernel, CpuSpec.of(target_for(hardware))
    return dense_functions(kernel, default_tiling(kernel, machine), machine)
