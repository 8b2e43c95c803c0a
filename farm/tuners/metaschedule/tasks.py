"""Turns a PrimFunc into a task."""

import torch
from tvm import tirx
from tvm.tirx import PrimFunc

from farm.canonical import Json, digest
from farm.compiler.operators.catalog import Operator
from farm.compiler.operators.functions import operator_function
from farm.compiler.schedules import default_schedule
from farm.compiler.tir.dataflow import Dataflow
from farm.compiler.tir.targets import target_for
from farm.compiler.tir.traces import candidate_of
from farm.compiler.tir.workloads import normalized, workload_of
from farm.errors import InputError
from farm.records.types import Workload
from farm.tuners.metaschedule.work import work_of
from farm.tuners.protocol import Case, Site, Task

# Marks a case whose inputs are drawn at random. Nothing reads "hints", but this exact value is hashed into the checks
# of stored trials and is part of stored definitions. If it changed, all those tasks would be measured again.
RANDOM_INPUTS: Json = {"hints": {}}

_DEFAULT_TRIALS = 64
_MAX_SEARCHERS = 32
_CHECK_VERSION = 1  # raise it when sample inputs or tolerances change


def function_task(
    func: PrimFunc,
    site: Site,
    *,
    name: str,
    shape: Json,
    weight: float = 1.0,
    cold: bool = False,
    baseline: tuple[str, Json] | None = None,
) -> Task:
    """Returns a task that is checked against the unscheduled function, on random inputs.

    `weight` is how often the function runs. With `cold`, layout-free weights are flushed from the CPU's caches before
    each timed call. `baseline` is a `module:function` and some JSON. That function takes the JSON and the input
    tensors, and returns the PyTorch call to beat.
    """
    case = make_case(RANDOM_INPUTS, weight=weight, extras={"cold": cold, "baseline": baseline})
    task = make_task(func, workload_of(func, name, shape), case, site)
    task.workload["definition"] |= RANDOM_INPUTS | {"cold": cold}
    return task


def operator_task(operator: Operator, site: Site, *, name: str, shape: Json) -> Task:
    """Returns the task of a built-in operator, which is checked against PyTorch."""
    func = operator_function(operator)
    workload = workload_of(func, name, shape)
    workload["definition"]["operator"] = operator.to_json()
    return make_task(func, workload, make_case({"operator": operator.to_json()}), site)


def make_case(inputs: Json, *, weight: float = 1.0, extras: Json | None = None, code: str = "") -> Case:
    """Returns a case whose spec holds `inputs` and `extras`.

    `inputs` say what the kernel is given, and are part of the check's digest. `extras` are not, so pass `code`, a
    digest of any of the user's functions that they name.
    """
    return Case(
        inputs=digest(inputs)[:16],
        check="reference",
        digest=digest([_CHECK_VERSION, inputs, code]),
        spec=inputs | (extras or {}),
        weight=weight,
    )


def make_task(func: PrimFunc, workload: Workload, case: Case, site: Site) -> Task:
    """Returns a task whose stock candidate is the default schedule. It also sets the workload's `work`."""
    require_tunable(func)
    workload["work"] = work_of(func)
    default = default_schedule(normalized(func), target_for(site.hardware))
    # Where most schedules are the same code, only a single searcher can avoid proposing it twice.
    searchers = 1 if Dataflow(func).has_few_schedules else _MAX_SEARCHERS
    return Task(workload, (case,), (candidate_of(default),), default_trials=_DEFAULT_TRIALS, most_searchers=searchers)


def require_tunable(func: PrimFunc) -> None:
    """Raises InputError unless all parameters are buffers of fixed shapes and torch's dtypes, and one is written."""
    for param in func.params:
        if not isinstance(param.ty, tirx.BufferType):
            raise InputError(f"parameter {param.name} is not a buffer; give it a value in `shapes`")
        if unknown := [str(extent) for extent in param.shape if not isinstance(extent, tirx.IntImm)]:
            raise InputError(f"the shape of {param.name} depends on {', '.join(unknown)}; give it a value in `shapes`")
        if not isinstance(getattr(torch, str(param.dtype), None), torch.dtype):
            raise InputError(f"parameter {param.name} has dtype {param.dtype}, which PyTorch lacks")
    if not Dataflow(func).outputs:
        raise InputError("the function writes none of its parameters")
