"""Rules for CUDA targets, from the most ambitious to the one that fits anything."""

from tvm.s_tir import Schedule
from tvm.target import Target

from ..choices import Choices, Rule
from ..stages import stages


def thread_per_output(sch: Schedule, target: Target, choices: Choices) -> None:
    for stage in stages(sch):
        loops = sch.get_loops(stage.rv)
        spatial = [loops[axis] for axis in stage.spatial] or [sch.add_unit_loop(loops[0] if loops else stage.rv)]
        block, thread = sch.split(sch.fuse(*spatial), [None, 256])
        sch.bind(block, "blockIdx.x")
        sch.bind(thread, "threadIdx.x")


RULES: tuple[Rule, ...] = (thread_per_output,)
