"""Turns a PrimFunc into a task."""

import torch
from tvm import tirx
from tvm.tirx import PrimFunc

from farm.canonical import Json, digest
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.primfunc import prim_func
from farm.compiler.operators.catalog import Operator
from farm.compiler.operators.functions import operator_function
from farm.compiler.schedules import default_schedule
from farm.compiler.templates.choice import template_of
from farm.compiler.tir.dataflow import Dataflow
from farm.compiler.tir.targets import target_for
from farm.compiler.tir.traces import candidate_of
from farm.compiler.tir.workloads import normalized, workload_key, workload_of
from farm.errors import InputError
from farm.records.types import Workload
from farm.tuners.metaschedule.pytorch_reference import has_pytorch_form
from farm.tuners.metaschedule.work import work_of
from farm.tuners.protocol import Case, Site, Task

# Marks a case whose inputs are drawn at random. Nothing reads "hints", but this exact value is hashed into the checks
# of stored trials and is part of stored definitions. If it changed, all those tasks would be measured again.
RANDOM_INPUTS: Json = {"hints": {}}

_DEFAULT_TRIALS = 64
_MAX_SEARCHERS = 32
# Raise these when sample inputs or tolerances change, and keep them unequal. The first is for `tir:` entries alone.
_CHECK_VERSION, _PYTORCH_CHECK_VERSION = 1, 2


def function_task(
    func: PrimFunc,
    site: Site,
    *,
    name: str,
    shape: Json,
    weight: float = 1.0,
    cold: bool = False,
    fused_kernel: Json | None = None,
) -> Task:
    """Returns a task that is checked on random inputs.

    `weight` is how often the function runs. With `cold`, layout-free weights are flushed from the CPU's caches before
    each timed call. `fused_kernel` describes the kernel of a model that the function was written from. PyTorch's form
    of that is the reference and the baseline. Without it, the reference is the unscheduled function.
    """
    extras = {"cold": cold} | ({"fused_kernel": fused_kernel} if fused_kernel else {})
    case = make_case(RANDOM_INPUTS, weight=weight, extras=extras)
    workload = workload_of(func, name, shape)
    workload["definition"] |= RANDOM_INPUTS | extras
    return make_task(func, workload, case, site)


def operator_task(operator: Operator, site: Site, *, name: str, shape: Json) -> Task:
    """Returns the task of a built-in operator, which is checked against PyTorch."""
    func = operator_function(operator)
    workload = workload_of(func, name, shape)
    workload["definition"]["operator"] = operator.to_json()
    return make_task(func, workload, make_case({"operator": operator.to_json()}), site)


def stored_case(workload: Workload, site: Site) -> Case:
    """Returns the case of a workload whose campaign is not at hand.

    A stored description of a model's kernel counts only if it still lowers to the workload's function.
    """
    definition = workload["definition"]
    extras = {"cold": definition.get("cold", False)}
    if "operator" in definition:
        return make_case({"operator": definition["operator"]}, extras=extras)
    if description := definition.get("fused_kernel"):
        func = prim_func(FusedKernel.from_description(description), site.hardware.kind)
        extras |= {"fused_kernel": description} if workload_key(func) == workload["key"] else {}
    return make_case(RANDOM_INPUTS, extras=extras)


def make_case(inputs: Json, *, weight: float = 1.0, extras: Json | None = None, code: str = "") -> Case:
    """Returns a case whose spec holds `inputs` and `extras`.

    `inputs` say what the kernel is given, and are part of the check's digest. `extras` are not, so pass `code`, a
    digest of any of the user's functions that they name.
    """
    spec = inputs | (extras or {})
    return Case(
        inputs=digest(inputs)[:16],
        check="reference",
        digest=digest([_PYTORCH_CHECK_VERSION if has_pytorch_form(spec) else _CHECK_VERSION, inputs, code]),
        spec=spec,
        weight=weight,
    )


def make_task(func: PrimFunc, workload: Workload, case: Case, site: Site) -> Task:
    """Returns a task whose stock is the default schedule, and a template if that serves untuned. It sets `work`."""
    require_tunable(func)
    workload["work"] = work_of(func)
    default = default_schedule(normalized(func), target_for(site.hardware))
    # Where most schedules are the same code, only a single searcher can avoid proposing it twice.
    searchers = 1 if Dataflow(func).has_few_schedules else _MAX_SEARCHERS
    template = template_of(workload["definition"], site.hardware)
    stock = (candidate_of(default), *([template.default] if template and template.serves_untuned else []))
    return Task(workload, (case,), stock, default_trials=_DEFAULT_TRIALS, most_searchers=searchers)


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
