"""Defines the tuner of whole models. MetaSchedule tunes their kernels, and this tuner checks and times the result."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from importlib import import_module
from typing import Any

from pydantic import Field

from farm.canonical import digest
from farm.compiler.executor import toolchain
from farm.errors import InputError
from farm.hardware.classes import HardwareClass
from farm.records.history import Winner
from farm.records.types import Candidate, Toolchain, Trial, Workload
from farm.tuners.entry import Entry, OneOrMore, Shape
from farm.tuners.metaschedule.tuner import TUNER as KERNEL_TUNER
from farm.tuners.protocol import Bench, Knowledge, Request, Searcher, Site, Task, Tuner
from farm.tuners.ranges import Ranges, ranged_shapes
from farm.tuners.sources import Sources, require_callable_with


class ModelEntry(Entry):
    """Tunes a model for `torch.compile(backend="farm")` and `farm build`."""

    model: str = Field(description="file.py:name of a function of the shape that returns (module, example inputs).")
    shapes: OneOrMore[Shape] = Field([{}])
    ranges: Ranges | None = None

    def requests(self, sources: Sources) -> list[Request]:
        """Returns a request for each listed shape, and one for the ranges with each set of the other arguments."""
        definition, name = sources.model(self.model), self.name or self.model.rpartition(":")[2]
        spec = {"model": self.model}
        if not self.ranges:
            for shape in self.shapes:
                require_callable_with(definition, self.model, shape)
            return [Request(name, shape, spec) for shape in self.shapes]
        requests = []
        for ranged in ranged_shapes(definition, self.model, self.ranges, self.shapes):
            if all(low == high for low, high in ranged.bounds.values()):
                requests.append(Request(name, ranged.shape, spec))
            else:
                requests += (Request(name, ranged.fixed | sizes, spec) for sizes in ranged.listed)
                requests.append(Request(name, ranged.shape, spec | {"range": asdict(ranged)}))
        return requests


class FusedKernelsEntry(Entry):
    """Tunes the kernels that the torch.compile backend has listed in a file."""

    fused_kernels: str = Field(description="A file of missed kernels, which the torch.compile backend writes.")

    def requests(self, sources: Sources) -> list[Request]:
        try:
            kernels = json.loads(sources.attach(self.fused_kernels).read_bytes())
        except ValueError as error:
            raise InputError(f"{self.fused_kernels} is not JSON: {error}") from None
        return [Request(self.name or "compiled", {}, {"kernels": kernels})]


class _ExhaustiveSearcher:
    """Proposes a task's candidates in order, the default first: ways to put a model together, or a layer's tilings."""

    def __init__(self, task: Task, knowledge: Knowledge) -> None:
        tried = {digest(trial["candidate"]) for trial in knowledge.trials}
        self._left = [candidate for candidate in task.spaces[0]["candidates"] if digest(candidate) not in tried]

    def propose(self, count: int) -> list[Candidate] | None:
        proposed, self._left = self._left[:count], self._left[count:]
        return proposed or None

    def observe(self, trials: list[Trial]) -> None:
        pass


class ModelTuner(Tuner):
    """Turns a model into MetaSchedule tasks for its kernels, and its own for the whole and for a range's tilings."""

    name = toolchain.TUNER_NAME
    entries = {"model": ModelEntry, "fused_kernels": FusedKernelsEntry}  # noqa: RUF012
    kinds = ("cpu", "cuda")
    uses = (KERNEL_TUNER.name,)

    def plan(self, entry: ModelEntry | FusedKernelsEntry, sources: Sources) -> list[Request]:
        return entry.requests(sources)

    def toolchain(self, hardware: HardwareClass) -> Toolchain:
        return toolchain.toolchain(hardware)

    def environment(self, hardware: HardwareClass) -> dict[str, str]:
        return KERNEL_TUNER.environment(hardware)

    def preload(self, hardware: HardwareClass) -> None:
        KERNEL_TUNER.preload(hardware)
        for module in ("bench", "discovery", "range_bench", "range_discovery", "tilings"):
            import_module(f"{__package__}.{module}")

    def discover(self, request: Request, site: Site) -> list[Task]:
        from farm.tuners.model import discovery, range_discovery

        if "range" in request.spec:
            return range_discovery.range_tasks(request, site)
        find = discovery.described_tasks if "kernels" in request.spec else discovery.model_tasks
        return find(request, site)

    def resolve(self, task: Task, winners: Mapping[str, Winner], site: Site) -> Task:
        from farm.tuners.model.discovery import with_winners

        return with_winners(task, winners)

    def searcher(self, task: Task, knowledge: Knowledge, site: Site) -> Searcher:
        return _ExhaustiveSearcher(task, knowledge)

    def build(self, task: Task, candidate: Candidate, site: Site) -> Any:
        from farm.tuners.model.tilings import build_tiling

        # The backend compiles a whole model on its first call.
        return build_tiling(task, candidate, site) if "layer" in task.workload["definition"] else None

    def bench(self, task: Task, site: Site) -> Bench:
        from farm.tuners.model.bench import ModelBench
        from farm.tuners.model.range_bench import RangeBench
        from farm.tuners.model.tilings import TilingBench

        definition = task.workload["definition"]
        if "layer" in definition:
            return TilingBench(task, site)
        return RangeBench(task, site) if "ranges" in definition else ModelBench(task, site)

    def is_model(self, workload: Workload) -> bool:
        return "layer" not in workload["definition"]

    def candidate_count(self, task: Task) -> int:
        return len(task.spaces[0]["candidates"])

    def revive(self, workload: Workload, winner: Candidate, site: Site) -> Task | None:
        from farm.tuners.model.tilings import revived_task

        return revived_task(workload, site) if "layer" in workload["definition"] else None


TUNER = ModelTuner()
