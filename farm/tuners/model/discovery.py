"""Finds a model's tasks: one for each distinct kernel, and one for the whole model, which waits for those."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import torch

from farm.canonical import digest
from farm.compiler.executor.toolchain import TUNER_NAME
from farm.compiler.graph.aten_rules import Attention
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.primfunc import prim_func
from farm.compiler.graph.program import Program, lower
from farm.compiler.graph.trace import GraphRunner, Traced
from farm.errors import FallbackWarning, InputError
from farm.records.history import Winner
from farm.records.types import Workload
from farm.runtime.backend.winners import is_checkable
from farm.tuners.metaschedule.tasks import function_task
from farm.tuners.model.loading import backend_with, load_model, outputs_of
from farm.tuners.protocol import Case, Request, Site, Task

COMPILE_SECONDS = 1800


def model_tasks(request: Request, site: Site) -> list[Task]:
    """Returns the tasks of a `model:` entry. A kernel's weight is the number of its calls."""
    runs = _programs_run(request, site)
    kernels = {kernel.key: kernel for way in runs.values() for program in way for kernel in program.kernels}
    calls: Counter[str] = Counter()
    for way in runs.values():
        calls |= Counter(kernel.key for program in way for kernel in program.kernels)
    tunable = [kernel for kernel in kernels.values() if kernel.is_tunable and is_checkable(kernel)]
    tasks = [kernel_task(kernel, calls[kernel.key], request, site) for kernel in tunable]
    return [*tasks, _whole_task(request, runs, [task.workload["key"] for task in tasks])]


def described_tasks(request: Request, site: Site) -> list[Task]:
    """Returns the tasks of a `fused_kernels:` entry, which describes its kernels as JSON."""
    try:
        kernels = [(FusedKernel.from_description(x["kernel"]), x["calls"]) for x in request.spec["kernels"]]
    except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise InputError(f"that is not a file of fused kernels: {error!r}") from error
    return [kernel_task(kernel, calls, request, site) for kernel, calls in kernels]


def with_winners(task: Task, winners: Mapping[str, Winner]) -> Task:
    """Adds the kernels' winners to the whole model's task.

    The check's digest follows their finals, so the model is measured again exactly when one of them has changed.
    """
    tuned = {key: [x.candidate, x.microseconds, x.baseline_microseconds] for key, x in winners.items()}
    finals = sorted(winner.final["id"] for winner in winners.values())
    case = replace(task.cases[0], weight=task.weight)
    case = replace(case, digest=digest([case.digest, finals]), spec=case.spec | {"winners": tuned})
    return replace(task, cases=(case,))


def _programs_run(request: Request, site: Site) -> dict[Attention | None, list[Program]]:
    """Runs the model once, and returns the program of each graph that it ran, for each way of running attention."""
    runs: dict[Attention | None, list[Program]] = {way: [] for way in (None, *get_args(Attention))}

    def record(traced: Traced) -> GraphRunner:
        programs = {way: lower(traced.module, traced.weights, attention=way) for way in runs}

        def run(inputs: Sequence[torch.Tensor]) -> Sequence[Any]:
            for way, program in programs.items():
                runs[way].append(program)
            return traced.eager(inputs)

        return run

    model = load_model(site.root, request.spec["model"], request.shape, site.hardware.device)
    torch.compiler.reset()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        outputs_of(model, model.compiled(backend_with(record)))
    if not runs[None]:
        causes = "".join(f"; {x.message}" for x in caught if x.category is FallbackWarning)
        raise InputError(f"torch.compile finds no graph to tune in {request.spec['model']}{causes}")
    return runs


def kernel_task(kernel: FusedKernel, calls: int, request: Request, site: Site) -> Task:
    return function_task(
        prim_func(kernel, site.hardware.kind),
        site,
        name=f"{request.name}/{kernel.name}",
        shape=request.shape | kernel.dimensions,
        weight=calls,
        cold=bool(kernel.weights),
        fused_kernel=kernel.describe(),
    )


def _whole_task(request: Request, runs: Mapping[Attention | None, list[Program]], after: list[str]) -> Task:
    """Makes the whole model's task. Its candidates are the ways of running attention that give different programs."""
    keys = {way: [program.key for program in programs] for way, programs in runs.items()}
    ways = sorted(get_args(Attention), key=lambda way: keys[way] != keys[None])
    candidates = [{"attention": way} for way in (ways if keys[ways[0]] != keys[ways[1]] else ["tvm"])]
    workload = Workload(
        key=digest([TUNER_NAME, keys[None]]),
        tuner=TUNER_NAME,
        name=request.name,
        shape=request.shape,
        family=digest([TUNER_NAME, request.spec["model"]]),
        definition={
            "programs": list(dict.fromkeys(program.timing_key for program in runs[None])),
            "checked": list(dict.fromkeys(keys[None])),
            "kernels": after,
        },
    )
    spec = {"model": request.spec["model"], "shape": request.shape}
    case = Case(inputs=digest(spec)[:16], check="reference", digest=workload["key"], spec=spec | {"winners": {}})
    return Task(
        workload,
        (case,),
        stock=(candidates[0],),
        spaces=({"candidates": candidates},),
        after=tuple(after),
        run_seconds=COMPILE_SECONDS,
    )
