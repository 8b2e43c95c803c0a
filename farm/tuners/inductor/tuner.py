"""Defines the Inductor tuner. Its parts import PyTorch, so they are imported only where they run."""

import os
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

from farm.errors import FarmError
from farm.hardware.classes import HardwareClass
from farm.records.history import Winner
from farm.records.types import Candidate, Toolchain, Workload
from farm.runtime.inductor import toolchain
from farm.tuners.inductor.attention_search import AttentionSearcher
from farm.tuners.inductor.entries import InductorEntry
from farm.tuners.inductor.fusion_search import FusionSearcher
from farm.tuners.inductor.gemm_search import GemmSearcher
from farm.tuners.inductor.launch_search import LaunchSearcher
from farm.tuners.inductor.tasks import (
    attention_of,
    gemm_of,
    gemm_task,
    is_for_launches,
    model_winner,
    with_kernel_winners,
    with_kernels,
)
from farm.tuners.protocol import Bench, Knowledge, Request, Searcher, Site, Task, Tuner
from farm.tuners.sources import Sources

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_USERS_CACHE = os.environ.get(_CACHE_VARIABLE)  # read now, because importing Inductor sets it


class InductorTuner(Tuner):
    """Tunes `inductor:` entries: each GEMM and attention kernel of a model, the model itself, and its launches."""

    name = toolchain.TUNER_NAME
    entries = {"inductor": InductorEntry}  # noqa: RUF012
    kinds = ("cpu", "cuda")

    def plan(self, entry: InductorEntry, sources: Sources) -> list[Request]:
        return entry.requests(sources)

    def toolchain(self, hardware: HardwareClass) -> Toolchain:
        return toolchain.toolchain(hardware)

    def environment(self, hardware: HardwareClass) -> dict[str, str]:
        # Builders already fill the cores; and Inductor's imports ask for a GPU, which must not start CUDA.
        return {"TORCHINDUCTOR_COMPILE_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}

    def preload(self, hardware: HardwareClass) -> None:
        with suppress(ImportError, AttributeError):  # it only saves time, and `discover` says what this PyTorch lacks
            for module in ("discovery", "attention_bench", "gemm_bench", "launch_bench", "model_bench"):
                import_module(f"{__package__}.{module}")
            import_module("farm.runtime.inductor.adapter.compiling").warm_up(hardware.device)
        if hardware.kind == "cuda":
            import_module("farm.tuners.space.surrogate")

    def discover(self, request: Request, site: Site) -> list[Task]:
        from farm.runtime.inductor.adapter.failures import describe_failure

        try:
            from farm.tuners.inductor.discovery import model_tasks
        except ImportError as error:
            raise FarmError(describe_failure("tuning Inductor", error)) from error
        _share_cache(site)
        return model_tasks(request, site)

    def resolve(self, task: Task, winners: Mapping[str, Winner], site: Site) -> Task:
        if not is_for_launches(task.workload):
            return with_kernel_winners(task, winners)
        from farm.tuners.inductor.launch_bench import generated_kernels

        _share_cache(site)
        recipe = model_winner(task, winners)
        return with_kernels(task, recipe, generated_kernels(task, recipe, site))

    def searcher(self, task: Task, knowledge: Knowledge, site: Site) -> Searcher:
        if gemm := gemm_of(task.workload):
            return GemmSearcher(gemm, task, knowledge, site.hardware)
        if attention := attention_of(task.workload):
            return AttentionSearcher(attention, task, knowledge, site.hardware)
        return (LaunchSearcher if is_for_launches(task.workload) else FusionSearcher)(task, knowledge)

    def build(self, task: Task, candidate: Candidate, site: Site) -> Any:
        from farm.tuners.inductor import attention_bench, gemm_bench, model_bench

        _share_cache(site)
        if gemm := gemm_of(task.workload):
            return gemm_bench.build(gemm, candidate, site)
        if attention_of(task.workload):
            return attention_bench.build(task, candidate, site)
        return model_bench.fill_cache(task, candidate, site)

    def bench(self, task: Task, site: Site) -> Bench:
        from farm.tuners.inductor.attention_bench import AttentionBench
        from farm.tuners.inductor.gemm_bench import GemmBench
        from farm.tuners.inductor.launch_bench import LaunchBench
        from farm.tuners.inductor.model_bench import RecipeBench

        _share_cache(site)
        if gemm := gemm_of(task.workload):
            return GemmBench(gemm, site)
        if attention := attention_of(task.workload):
            return AttentionBench(attention, task, site)
        return (LaunchBench if is_for_launches(task.workload) else RecipeBench)(task, site)

    def is_model(self, workload: Workload) -> bool:
        return "other_templates" in workload["definition"]

    def parts(self, candidate: Candidate) -> Mapping[str, Candidate]:
        return candidate.get("gemms", {}) | candidate.get("attention", {})

    def revive(self, workload: Workload, winner: Candidate, site: Site) -> Task | None:
        return gemm_task(workload) if gemm_of(workload) else None


def _share_cache(site: Site) -> None:
    """Points Inductor at the cache that this node's children share, where the bench finds what builders compiled."""
    os.environ[_CACHE_VARIABLE] = _USERS_CACHE or str(site.scratch / "inductor")


TUNER = InductorTuner()
