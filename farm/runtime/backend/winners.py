"""What tuning found for a program: a schedule for each kernel, and where PyTorch won."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from farm.compiler.executor import toolchain as model_toolchain
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.primfunc import prim_func
from farm.compiler.graph.program import Program
from farm.compiler.tir import toolchain as kernel_toolchain
from farm.compiler.tir.workloads import workload_key
from farm.hardware.classes import HardwareClass
from farm.measure.ranking import is_clearly_faster
from farm.records.types import Candidate
from farm.runtime.folder import PulledFolder, PulledWinner


@dataclass(frozen=True)
class Tuned:
    candidate: Candidate
    microseconds: float
    pytorch_microseconds: float | None

    @property
    def pytorch_wins(self) -> bool:
        return self.pytorch_microseconds is not None and is_clearly_faster(self.pytorch_microseconds, self.microseconds)


@dataclass(frozen=True)
class Winners:
    kernels: Mapping[str, Tuned] = field(default_factory=dict)  # by workload key
    models: Mapping[str, Tuned] = field(default_factory=dict)  # by the key of each of their programs
    why_empty: str | None = None
    lenders: Sequence[PulledWinner] = ()  # whose traces other shapes may try

    @staticmethod
    def pulled(folder: PulledFolder, hardware: HardwareClass) -> "Winners":
        kernels, models = (
            folder.winners(tuner.TUNER_NAME, hardware, tuner.toolchain(hardware))
            for tuner in (kernel_toolchain, model_toolchain)
        )
        return Winners(
            {key: _tuned(winner) for key, winner in kernels.by_key.items()},
            {key: _tuned(x) for x in models.by_key.values() for key in x.workload["definition"]["programs"]},
            kernels.why_empty,
            list(kernels.by_key.values()),
        )

    def look_up(self, program: Program) -> tuple[dict[str, Tuned], list[FusedKernel]]:
        """The hits, by `FusedKernel.key`, and the misses."""
        hits, misses = {}, []
        for key, kernel in {kernel.key: kernel for kernel in program.kernels if kernel.is_tunable}.items():
            if self.kernels and (tuned := self.kernels.get(workload_key(prim_func(kernel, program.device)))):
                hits[key] = tuned
            elif is_checkable(kernel):
                misses.append(kernel)
        return hits, misses


def is_checkable(kernel: FusedKernel) -> bool:
    """One that gives infinities or only zeros on plain inputs, as a mask's does, is never tuned, and so no miss."""
    if kernel.is_product and len(kernel.nodes) == 1:
        return True
    generator = torch.Generator().manual_seed(0)
    for low, high in ((0.1, 1.0), (-1.0, 1.0)):
        values = {}
        for view in kernel.inputs:
            uniform = torch.rand(view.node.size, generator=generator, device="cpu")
            values[view.node] = (low + (high - low) * uniform if view.dtype.is_floating_point else uniform.round()).to(
                view.dtype
            )
        result = kernel.evaluate(values.__getitem__)
        if result.isfinite().all() and result.any():
            return True
    return False


def describe_misses(misses: list[FusedKernel], hardware: HardwareClass, why: str | None) -> str:
    named = ", ".join(f"{kernel.name} {list(kernel.output.shape)}" for kernel in misses)
    count = "1 kernel has" if len(misses) == 1 else f"{len(misses)} kernels have"
    return f"miss: {count} no tuned winner for {hardware}{f' ({why})' if why else ''}: {named}"


def _tuned(winner: PulledWinner) -> Tuned:
    return Tuned(winner.candidate, winner.microseconds, winner.baseline[1] if winner.baseline else None)
