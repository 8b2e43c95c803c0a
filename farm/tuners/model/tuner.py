"""Defines the tuner of whole models. MetaSchedule tunes their kernels, and this tuner checks and times the result."""

import json
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from pydantic import Field

from farm.canonical import digest
from farm.compiler.executor import toolchain
from farm.errors import InputError
from farm.hardware.classes import HardwareClass
from farm.records.history import Winner
from farm.records.types import Candidate, Toolchain, Trial
from farm.tuners.entry import Entry, OneOrMore, Shape
from farm.tuners.metaschedule.tuner import TUNER as KERNEL_TUNER
from farm.tuners.protocol import Bench, Knowledge, Request, Searcher, Site, Task, Tuner
from farm.tuners.sources import Sources, require_callable_with


class ModelEntry(Entry):
    """Tunes a model for `torch.compile(backend="farm")` and `farm build`."""

    model: str = Field(description="file.py:name of a function of the shape that returns (module, example inputs).")
    shapes: OneOrMore[Shape] = Field([{}])

    def requests(self, sources: Sources) -> list[Request]:
        definition = sources.function(self.model)
        for shape in self.shapes:
            require_callable_with(definition, self.model, shape)
        name = self.name or self.model.rpartition(":")[2]
        return [Request(name, shape, {"model": self.model}) for shape in self.shapes]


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
    """Proposes each of the few ways to put a model together, the default first."""

    def __init__(self, task: Task, knowledge: Knowledge) -> None:
        tried = {digest(trial["candidate"]) for trial in knowledge.trials}
        self._left = [candidate for candidate in task.spaces[0]["candidates"] if digest(candidate) not in tried]

    def propose(self, count: int) -> list[Candidate] | None:
        proposed, self._left = self._left[:count], self._left[count:]
        return proposed or None

    def observe(self, trials: list[Trial]) -> None:
        pass


class ModelTuner(Tuner):
    """Turns a model into MetaSchedule tasks for its kernels, and a task of its own for the whole."""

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
        for module in ("bench", "discovery"):
            import_module(f"{__package__}.{module}")

    def discover(self, request: Request, site: Site) -> list[Task]:
        from farm.tuners.model import discovery

        find = discovery.described_tasks if "kernels" in request.spec else discovery.model_tasks
        return find(request, site)

    def resolve(self, task: Task, winners: Mapping[str, Winner], site: Site) -> Task:
        from farm.tuners.model.discovery import with_winners

        return with_winners(task, winners)

    def searcher(self, task: Task, knowledge: Knowledge, site: Site) -> Searcher:
        return _ExhaustiveSearcher(task, knowledge)

    def build(self, task: Task, candidate: Candidate, site: Site) -> Any:
        return None  # the backend compiles on the model's first call

    def bench(self, task: Task, site: Site) -> Bench:
        from farm.tuners.model.bench import ModelBench

        return ModelBench(task, site)


TUNER = ModelTuner()
