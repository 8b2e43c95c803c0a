"""Lists the kernels that a model's winning recipe generates, and times recipes that pin their launch configs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from farm.canonical import Json
from farm.records.types import Candidate
from farm.runtime.inductor.adapter.analysing import analyse
from farm.runtime.inductor.adapter.choices import LoweringReport
from farm.runtime.inductor.adapter.compiling import unlimited_recompiles
from farm.runtime.inductor.adapter.failures import optional
from farm.runtime.inductor.recipes import Recipe
from farm.tuners.inductor.model_bench import RecipeBench, weighted_examples
from farm.tuners.protocol import Site, Task


def generated_kernels(task: Task, winner: Candidate, site: Site) -> dict[str, Json]:
    """Returns the launch configs to try for each kernel that a recipe leaves Inductor to benchmark, by its key."""
    recipe, report = Recipe.of(winner), LoweringReport()

    def backend(graph: Any, inputs: Sequence[Any]) -> Any:
        return analyse(recipe, graph, inputs, report, with_launches=True)

    torch.compiler.reset()
    with optional("pinning launch configs"), unlimited_recompiles():
        for model, _ in weighted_examples(task.cases[0], site):
            model.run(model.compiled(backend))
    torch.compiler.reset()
    return report.launches


class LaunchBench(RecipeBench):
    """Holds a model as its own task does. The baseline is its winner, with the launch configs that Inductor picks."""

    def __init__(self, task: Task, site: Site) -> None:
        super().__init__(task, site)
        self._recipe = task.spaces[0]["recipe"]

    def baseline(self) -> tuple[str, Callable[[], float]]:
        unpinned = self.load(self._recipe, None)
        unpinned.check()
        return "Inductor's launches", unpinned.time
