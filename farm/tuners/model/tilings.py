"""Tunes the tiling of a dense layer for each part of a range of rows, on a CPU."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import tvm_ffi

from farm.canonical import Json, digest
from farm.compiler.executor.tilings import layer_kernel
from farm.compiler.executor.toolchain import TUNER_NAME
from farm.compiler.templates.choice import template_for
from farm.compiler.templates.product import ProductTemplate
from farm.compiler.tir.build import ALIGNMENT, BuiltFunction
from farm.compiler.tir.openmp import share_torch_threads
from farm.compiler.tir.targets import target_for
from farm.measure.guard_bands import GuardedBuffer
from farm.measure.outcomes import WrongResultError
from farm.measure.outputs import SPLIT_FLOAT32_EPSILON, Expected, poison, tolerance
from farm.measure.timers import CpuTimer
from farm.records.types import Candidate, Workload
from farm.tuners.protocol import Bench, Case, Site, Task
from farm.tuners.ranges import LISTED_WEIGHT, awkward_sizes, typical_sizes

_CUTS = (1, 16, 64, 256)  # the most rows of each part but the last
_MOST_TIMED_ROWS = 1024  # more rows only repeat the same chunks
_DEFAULT_TRIALS = 16
_GUARD_BYTES, _GUARD_PATTERN = 64 * ALIGNMENT, 0xA5


def tiling_tasks(
    layer: Json, rows: tuple[int, int], listed: Collection[int], calls: int, name: str, shape: Json, site: Site
) -> list[Task]:
    """Returns a task for each part of a layer's `rows`. The `listed` numbers of rows weigh more in the timing."""
    low, high = max(rows[0], 1), rows[1]
    ends = [low - 1, *(cut for cut in _CUTS if low <= cut < high), high]
    tasks = []
    for least, most in ((last + 1, end) for last, end in pairwise(ends) if last < end):
        definition = {"layer": layer, "rows": [least, most], "programs": [], "kernels": []}
        sizes = {"rows": f"{least}..{most}", "weight": f"{layer['depth']}x{layer['columns']}"}
        workload = Workload(
            key=digest([TUNER_NAME, "dense", layer, least, most]),
            tuner=TUNER_NAME,
            name=f"{name}/dense",
            shape=shape | sizes,
            family=digest([TUNER_NAME, "dense", layer]),
            definition=definition,
        )
        tasks.append(_task(workload, [count for count in listed if least <= count <= most], calls, site))
    return tasks


def revived_task(workload: Workload, site: Site) -> Task:
    return _task(workload, [], 1, site)


def build_tiling(task: Task, candidate: Candidate, site: Site) -> Json:
    scheduled = _template(task.workload["definition"]["layer"], site).functions(candidate)
    built = BuiltFunction.from_scheduled(scheduled, target_for(site.hardware), checks_arguments=False)
    return built.to_artifact(site.scratch)


def _task(workload: Workload, listed: Collection[int], calls: int, site: Site) -> Task:
    least, most = workload["definition"]["rows"]
    top = max(least, min(most, _MOST_TIMED_ROWS))
    weights = dict.fromkeys((least, typical_sizes({"rows": (least, top)})["rows"], top), 1)
    timed = sorted(map(list, (weights | dict.fromkeys(listed, LISTED_WEIGHT)).items()))
    case = Case(digest(timed)[:16], "reference", digest([workload["key"], timed]), {"timed": timed}, weight=calls)
    candidates = _template(workload["definition"]["layer"], site).candidates(most)
    spaces = ({"candidates": candidates},)
    return Task(
        workload, (case,), stock=(candidates[0],), spaces=spaces, default_trials=_DEFAULT_TRIALS, run_seconds=300
    )


def _template(layer: Json, site: Site) -> ProductTemplate:
    """Returns the template of the layer's product alone. The whole model's check covers its epilogues."""
    template = template_for(layer_kernel(layer), site.hardware)
    assert isinstance(template, ProductTemplate)
    return template


def _operand(shape: tuple[int, int], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    if dtype.is_floating_point:
        return (torch.randn(shape, generator=generator) / 2).to(dtype)
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, generator=generator, dtype=dtype)


class TilingBench(Bench):
    """Holds a layer's weight, and inputs for its most rows. Fewer rows are the first of those."""

    cache = "cold"  # a model's weights push each other out

    def __init__(self, task: Task, site: Site) -> None:
        share_torch_threads(site.hardware.threads)
        layer, (least, most) = (task.workload["definition"][name] for name in ("layer", "rows"))
        self._scratch, matrices = site.scratch, _template(layer, site).matrices
        self._timed: dict[int, float] = {}
        for case in task.cases:
            for rows, weight in case.spec["timed"]:
                self._timed[rows] = self._timed.get(rows, 0) + weight * case.weight
        self._checked = sorted({*awkward_sizes(least, most), *self._timed})
        generator = torch.Generator().manual_seed(0)
        self._left = _operand((most, layer["depth"]), matrices.left.dtype, generator)
        self._weight = _operand((layer["columns"], layer["depth"]), matrices.right.dtype, generator)
        self._right = (self._left.double() @ self._weight.double().T).to(matrices.node.dtype)
        self._tolerance = tolerance(
            self._right.dtype, layer["depth"], SPLIT_FLOAT32_EPSILON * ("splits_float32" in layer)
        )
        self._expected: dict[int, Expected] = {}
        self._packed: dict[int, torch.Tensor] = {}  # by the packer's key

    def load(self, candidate: Candidate, artifact: Any) -> "Loaded":
        built = BuiltFunction.from_artifact(artifact, self._scratch)
        (packer,) = built.packers.values()
        if packer.key not in self._packed:
            self._packed[packer.key] = packer(self._weight)
        packed = self._packed[packer.key]

        def run(rows: int, output: torch.Tensor) -> None:
            built.main(rows, self._left, packed, output)

        return Loaded(partial(self._check, run), self._timer(run, packed))

    def baseline(self) -> tuple[str, Callable[[], float]] | None:
        if self._weight.dtype != self._right.dtype:
            return None  # PyTorch has no one operator for a quantised layer

        def run(rows: int, output: torch.Tensor) -> None:
            torch.mm(self._left[:rows], self._weight.T, out=output)

        return "pytorch", self._timer(run, self._weight)

    def _check(self, run: Callable[[int, torch.Tensor], None]) -> None:
        for rows in self._checked:
            right = self._right[:rows]
            if rows not in self._expected:
                self._expected[rows] = Expected(right, self._tolerance, f"the output of {rows} rows")
            guarded = GuardedBuffer(right.nbytes, _GUARD_BYTES, _GUARD_BYTES, _GUARD_PATTERN, "cpu")
            output = poison(guarded.bytes.view(right.dtype).view(right.shape))
            run(rows, output)
            if side := guarded.take_overwritten():
                raise WrongResultError(f"it wrote {side} of the output of {rows} rows")
            self._expected[rows].require(output)

    def _timer(self, run: Callable[[int, torch.Tensor], None], weight: torch.Tensor) -> Callable[[], float]:
        flush = partial(tvm_ffi.get_global_func("cache_flush_cpu_non_first_arg"), None, weight)
        timers: dict[Callable[[], float], float] = {
            CpuTimer(partial(run, rows, torch.empty_like(self._right[:rows])), flush): share
            for rows, share in self._timed.items()
        }
        return partial(weighted_mean, timers)


def weighted_mean(timers: Mapping[Callable[[], float], float]) -> float:
    """Takes a sample with each timer, and returns their mean by the timers' weights."""
    return sum(weight * timer() for timer, weight in timers.items()) / sum(timers.values())


class Loaded(NamedTuple):
    """Holds the functions that check and time one candidate."""

    check: Callable[[], None]
    time: Callable[[], float]
