"""Connects the Triton modules to the tuner protocol. Most import Triton and torch, so they are imported on use."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from farm.canonical import digest
from farm.hardware.classes import HardwareClass
from farm.records.history import Winner
from farm.records.types import Candidate, Toolchain, Workload
from farm.runtime.triton.toolchain import toolchain
from farm.tuners.protocol import Bench, Knowledge, Request, Searcher, Site, Task, Tuner
from farm.tuners.sources import Sources, load_object
from farm.tuners.triton import exports, planning
from farm.tuners.triton.entry import TritonEntry
from farm.tuners.triton.scratch import share_compile_cache
from farm.tuners.triton.source_changes import source_change


class TritonTuner(Tuner):
    """Tunes the configs of Triton kernels, on a GPU or on Triton's interpreter."""

    name = "triton"  # stored with every record, and in pulled folders
    entries = {"triton": TritonEntry}  # noqa: RUF012
    kinds = ("cuda", "interpreter")
    formats = ("vllm", "sglang", "torchao")

    def plan(self, entry: TritonEntry, sources: Sources) -> list[Request]:
        return planning.plan(entry, sources)

    def toolchain(self, hardware: HardwareClass) -> Toolchain:
        return toolchain(hardware)

    def environment(self, hardware: HardwareClass) -> dict[str, str]:
        return {"TRITON_INTERPRET": "1" if hardware.kind == "interpreter" else "0"}

    def preload(self, hardware: HardwareClass) -> None:
        from triton.runtime import cache

        from farm.runtime.triton.intercept import intercept_autotuners, intercept_jit

        for part in ("bench", "building", "discovery"):
            import_module(f"{__package__}.{part}")
        intercept_autotuners()
        intercept_jit()
        # Triton keys its cache on a slow hash of its own files. This cache lasts only as long as the worker, so the
        # compiler's version is enough.
        token = digest(toolchain(hardware))
        cache.triton_key = lambda: token

    def import_user_code(self, request: Request, site: Site) -> None:
        from farm.tuners.triton.saved_launches import load_kernel

        share_compile_cache(site)
        if "function" in (part := request.spec["parts"][0]):
            load_object(site.root, part["function"])
        else:
            load_kernel(part, site.root)

    def discover(self, request: Request, site: Site) -> list[Task]:
        from farm.tuners.triton.discovery import discover

        share_compile_cache(site)
        return discover(request, site)

    def resolve(self, task: Task, winners: Mapping[str, Winner], site: Site) -> Task:
        from farm.tuners.triton.ordering import resolve

        return resolve(task, winners)

    def searcher(self, task: Task, knowledge: Knowledge, site: Site) -> Searcher:
        from farm.tuners.triton.saved_launches import meta_launch
        from farm.tuners.triton.spaces import TritonSearcher

        def admit(configs: list[Candidate]) -> list[Candidate]:
            # Only a kernel that prunes is loaded, since importing its library can take ten seconds.
            for spec in (case.spec for case in task.cases if case.spec.get("sample") and case.spec["prunes"]):
                with suppress(Exception):  # pruning may need real tensors; the bench applies it in any case
                    configs = meta_launch(spec, site.root).admitted(configs)
            return configs

        platform = {"hardware": site.hardware.name, "toolchain": digest(toolchain(site.hardware))}
        return TritonSearcher(task, knowledge, platform, admit)

    def candidate_count(self, task: Task) -> int | None:
        return None if task.spaces else len(task.stock)

    def source_change(self, workload: Workload, winner: Candidate, stock: Candidate | None) -> str | None:
        return source_change(workload["definition"], winner, stock)

    def build(self, task: Task, candidate: Candidate, site: Site) -> None:
        from farm.tuners.triton.building import build

        share_compile_cache(site)
        build(task, candidate, site)

    def bench(self, task: Task, site: Site) -> Bench:
        from farm.tuners.triton.bench import TritonBench

        share_compile_cache(site)
        return TritonBench(task, site)

    def export_as(
        self,
        format: str,
        winners: Sequence[tuple[Workload, Candidate, float]],
        hardware: HardwareClass,
        toolchain: Toolchain,
        to: Path,
    ) -> None:
        exports.write(format, winners, hardware, toolchain, to)


TUNER = TritonTuner()
