"""The two kinds of task, as data."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from farm.canonical import Json, digest
from farm.records.history import Winner
from farm.records.types import Candidate, Workload
from farm.runtime.inductor.gemms import ATEN, Gemm
from farm.runtime.inductor.toolchain import TUNER_NAME
from farm.tuners.inductor.moves import default_candidates
from farm.tuners.protocol import Case, Request, Task

CHECK_VERSION = 1  # raise it when sample inputs or tolerances change
FUSION_TRIALS = 24
FEWEST_GEMM_TRIALS, MOST_GEMM_TRIALS = 24, 96


def gemm_of(workload: Workload) -> Gemm | None:
    definition = workload["definition"]
    return Gemm(**definition["gemm"]) if "gemm" in definition else None


def gemm_workload(gemm: Gemm, request: Request) -> Workload:
    return {
        "key": gemm.key,
        "tuner": TUNER_NAME,
        "name": f"{request.name}/{gemm.op}",
        "shape": gemm.shape | request.shape,
        "family": f"inductor {gemm.op} {gemm.work['dtype']}",
        "definition": {"gemm": asdict(gemm)},
        "work": gemm.work,
    }


def gemm_task(
    workload: Workload, stock: Sequence[Candidate] = (), space: Json | None = None, calls: int = 1, share: float = 1.0
) -> Task:
    """`share` is its estimated time, as a part of that of the model's longest GEMM."""
    case = Case("random operands", "reference", digest([CHECK_VERSION, workload["key"]]), {}, calls)
    trials = FEWEST_GEMM_TRIALS + round(share * (MOST_GEMM_TRIALS - FEWEST_GEMM_TRIALS))
    space = space or {}
    return Task(
        workload, (case,), (ATEN, *stock), (space,), default_trials=space.get("trials") or trials, run_seconds=60
    )


def model_task(workload: Workload, case: Case, space: Json) -> Task:
    return Task(
        workload,
        (case,),
        stock=tuple(default_candidates(space)),
        spaces=(space,),
        after=tuple(space["gemms"]),
        default_trials=space.get("trials") or FUSION_TRIALS,
        build_seconds=1800,
        run_seconds=1800,  # graphs after the first are compiled as the model is checked
    )


def with_gemm_winners(task: Task, winners: Mapping[str, Winner]) -> Task:
    """Adds each GEMM's winner and its best templates, which may win once an epilogue is fused into it."""
    found: Json = {"winners": {}, "templates": {}}
    for key, winner in sorted(winners.items()):
        if winner.candidate != ATEN:
            found["winners"][key] = winner.candidate
        by_tile: dict[tuple[object, ...], Candidate] = {}
        for choice in (each["candidate"] for each in winner.ranking if "BLOCK_M" in each["candidate"]):
            by_tile.setdefault((choice["template"], choice["BLOCK_M"], choice["BLOCK_N"]), choice)
        if by_tile:
            found["templates"][key] = list(by_tile.values())
    # Discovery's own peak was taken on a shared device, and is only good enough until a final has measured one.
    dtype = task.workload["work"]["dtype"]
    finals = (winner.final for _, winner in sorted(winners.items()))
    peaks = [{"peak": final["peak"]} for final in finals if "peak" in final and final["work"]["dtype"] == dtype]
    spaces = tuple(space | found | (peaks[0] if peaks else {}) for space in task.spaces)
    # A candidate holds GEMM choices, so new ones must restart the search, even where its budget is spent.
    cases = tuple(replace(case, digest=digest([case.digest, found])) for case in task.cases)
    return replace(task, cases=cases, stock=tuple(default_candidates(spaces[0])), spaces=spaces)


def most_trials(task: Task, budget: int | None) -> int:
    """With minutes alone, a search stops at its default: the model's own task needs some of them too."""
    limit = budget or task.default_trials or MOST_GEMM_TRIALS
    return min(limit, max(space.get("trials") or limit for space in task.spaces))
