"""Finds a model's tasks: one for each distinct kernel, and one for the whole model, which waits for those."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from farm.canonical import digest
from farm.compiler.executor.kernels import needs_pytorchs_attention
from farm.compiler.executor.toolchain import TUNER_NAME
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.primfunc import prim_func
from farm.compiler.graph.program import IDENTIFYING_WAY, Program, lower, way_of
from farm.compiler.graph.trace import GraphRunner, Traced
from farm.errors import FallbackWarning, InputError
from farm.records.history import Winner
from farm.records.types import Candidate, Workload
from farm.runtime.backend.winners import is_checkable
from farm.tuners.metaschedule.tasks import function_task
from farm.tuners.model.loading import backend_with, load_model, outputs_of
from farm.tuners.protocol import Case, Request, Site, Task

COMPILE_SECONDS = 1800
# The ways to put a model together, which only its whole latency can judge. The first is what serves untuned.
_WAYS: list[Candidate] = [
    {"attention": "fused", "merges": True},
    {"attention": "fused"},
    {"attention": "pytorch"},
    {"attention": "tvm"},
    {"attention": "fused", "merges": True, "heads_major": True},
    {"attention": "fused", "merges": True, "channels_last": True},
    {"attention": "fused", "merges": True, "heads_major": True, "channels_last": True},
]
# On a GPU, the backend itself times the alternatives for each product and for attention. The second way is that of an
# executable, and is tried only where no fused kernel of ours takes the model's attention.
_GPU_WAYS: list[Candidate] = [_WAYS[0], {"attention": "tvm", "merges": True}]


def model_tasks(request: Request, site: Site) -> list[Task]:
    """Returns the tasks of a `model:` entry. A kernel's weight is the number of its calls."""
    is_gpu = site.hardware.kind == "cuda"
    ways = _GPU_WAYS if is_gpu else _WAYS
    known_as, *runs = _programs_run(request, site, ways)
    if is_gpu and not any(needs_pytorchs_attention(program, site.hardware) for program in runs[0]):
        ways, runs = ways[:1], runs[:1]
    tuned = runs if is_gpu else [known_as, *runs]
    kernels = {kernel.key: kernel for way in tuned for program in way for kernel in program.tunable}
    calls: Counter[str] = Counter()
    for way in tuned:
        calls |= Counter(kernel.key for program in way for kernel in program.kernels)
    tunable = [kernel for kernel in kernels.values() if is_checkable(kernel)]
    tasks = [kernel_task(kernel, calls[kernel.key], request, site) for kernel in tunable]
    return [
        *tasks,
        _whole_task(request, known_as, list(zip(ways, runs, strict=True)), [task.workload["key"] for task in tasks]),
    ]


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


def _programs_run(request: Request, site: Site, candidates: list[Candidate]) -> list[list[Program]]:
    """Runs the model once, and returns the program of each graph that it ran: as it is known, and in each way."""
    ways = [IDENTIFYING_WAY, *map(way_of, candidates)]
    runs: list[list[Program]] = [[] for _ in ways]

    def record(traced: Traced) -> GraphRunner:
        programs = [lower(traced.module, traced.weights, **way) for way in ways]

        def run(inputs: Sequence[torch.Tensor]) -> Sequence[Any]:
            for ran, program in zip(runs, programs, strict=True):
                ran.append(program)
            return traced.eager(inputs)

        return run

    model = load_model(site.root, request.spec["model"], request.shape, site.hardware.device)
    torch.compiler.reset()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        outputs_of(model, model.compiled(backend_with(record)))
    if not runs[0]:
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


def _whole_task(
    request: Request, known_as: list[Program], runs: list[tuple[Candidate, list[Program]]], after: list[str]
) -> Task:
    """Makes the whole model's task. Its candidates are those of the ways that give different programs."""
    keys = [program.key for program in known_as]
    alike: dict[tuple[str, ...], list[Candidate]] = defaultdict(list)
    for way, ran in runs:
        alike[tuple(program.key for program in ran)].append(way)
    # Of ways that give the same programs, the one that says the least names them, and of those the last.
    candidates = [min(reversed(ways), key=len) for ways in alike.values()]
    workload = Workload(
        key=digest([TUNER_NAME, keys]),
        tuner=TUNER_NAME,
        name=request.name,
        shape=request.shape,
        family=digest([TUNER_NAME, request.spec["model"]]),
        definition={
            "programs": list(dict.fromkeys(program.timing_key for program in known_as)),
            "checked": list(dict.fromkeys(keys)),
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
