"""Checking and timing the whole model, compiled as `farm.apply` will compile it."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from farm.database.records import Candidate
from farm.measure.outcomes import BuildError
from farm.measure.timers import timer
from farm.runtime.inductor.adapter.compiling import Interruption, compile_with, unlimited_recompiles
from farm.runtime.inductor.recipes import Recipe
from farm.tuners.inductor.gemm_bench import naming_resource_errors, poison_next, use_tf32
from farm.tuners.inductor.models import EagerOutputs, Model
from farm.tuners.protocol import Bench, Site, Task

_loaded: "weakref.WeakSet[ModelKernel]" = weakref.WeakSet()


class _Backend:
    def __init__(self, candidate: Candidate, site: Site) -> None:
        self._recipe, self._hardware = Recipe.of(candidate), site.hardware.name

    def __call__(self, graph: Any, inputs: Sequence[Any]) -> Any:
        compiled, findings = compile_with(self._recipe, self._hardware, graph, inputs)
        if refused := {str(gemm) for gemm in findings.gemms} & set(findings.missed):
            raise BuildError(f"Inductor does not offer the chosen template for {', '.join(sorted(refused))}")
        return compiled


def fill_cache(task: Task, candidate: Candidate, site: Site) -> None:
    """Compiles the first graph. Reaching any other means running the model, which would disturb a timing."""
    backend = _Backend(candidate, site)

    def compile_and_leave(graph: Any, inputs: Sequence[Any]) -> None:
        backend(graph, inputs)
        raise Interruption

    model = Model.load(site.root, task.cases[0].spec)
    try:
        model = model.to(site.hardware.device, weights=False)
    except torch.OutOfMemoryError:
        return  # the other builders hold the device's memory, so the bench compiles this one
    threads = torch.get_num_threads()
    torch.set_num_threads(site.hardware.threads)  # C++ is generated for a number of threads
    use_tf32(model.tf32)
    try:
        with suppress(Interruption), naming_resource_errors(), unlimited_recompiles(), torch.no_grad():
            model.compiled(compile_and_leave)(*model.inputs)
    finally:
        torch.set_num_threads(threads)
        torch.compiler.reset()
        del model
        torch.cuda.empty_cache()


class ModelBench(Bench):
    def __init__(self, task: Task, site: Site) -> None:
        self.site = site
        self.cache = "cold" if site.hardware.kind == "cuda" else "warm"
        self.model = Model.load(site.root, task.cases[0].spec).to(site.hardware.device)
        self.eager = EagerOutputs(self.model)

    def load(self, candidate: Candidate, artifact: None) -> "ModelKernel":
        if not _loaded:
            torch.compiler.reset()  # or every earlier candidate stays in Dynamo's cache
        kernel = ModelKernel(self.model, self.eager, _Backend(candidate, self.site), self.site.hardware.device)
        _loaded.add(kernel)
        return kernel


class ModelKernel:
    def __init__(self, model: Model, eager: EagerOutputs, backend: _Backend, device: str) -> None:
        self._model, self._eager = model, eager
        compiled, inputs = model.compiled(backend), model.copy_of_inputs()
        self._compiled, self._timer = compiled, timer(device, lambda: compiled(*inputs))

    def check(self) -> None:
        def on_poison(*inputs: Any) -> Any:
            poison_next(self._eager.tensors)
            return self._compiled(*inputs)

        with naming_resource_errors(), unlimited_recompiles():
            self._model.run(self._compiled)  # Inductor settles its launch configs in the first call
            self._eager.require(self._model.run(on_poison))

    def time(self) -> float:
        with self._model.inferring(), unlimited_recompiles():
            return self._timer()
