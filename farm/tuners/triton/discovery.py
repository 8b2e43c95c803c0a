"""Turns a request into tasks, each with its key, cases, stock configs and search space."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from farm.canonical import Json, digest
from farm.errors import InputError, suggestion
from farm.records.types import Workload
from farm.runtime.capture.saving import shape_of, size_of
from farm.runtime.triton.fingerprint import kernel_fingerprint
from farm.runtime.triton.launch import Launch
from farm.runtime.triton.tensors import launch_tensors
from farm.tuners.protocol import Case, Request, Site, Task
from farm.tuners.sources import load_object
from farm.tuners.space import Constraint
from farm.tuners.triton.calls import bucketed, takes_config, task_key
from farm.tuners.triton.code_knobs import code_knobs
from farm.tuners.triton.constant_knobs import safe_widening, tunable_constants, with_own_values
from farm.tuners.triton.dry_run import ObservedLaunch, observe_captured, observe_function, observe_host_function
from farm.tuners.triton.exports import KNOBS, TORCHAO_KERNELS
from farm.tuners.triton.ordering import DiscoveredTask, ordered
from farm.tuners.triton.serving_stack_launches import device_fields, export_target, launched_config, own_launches
from farm.tuners.triton.spaces import JIT_SPACE, default_trials, fit_space
from farm.tuners.triton.work import work_of

_RUN_SECONDS = 30
_NO_SPACE: Json = {"auto": False, "knobs": {}, "configs": [], "constraints": []}


def discover(request: Request, site: Site) -> list[Task]:
    entry, parts = request.spec, request.spec["parts"]
    if "function" in parts[0] and takes_config(load_object(site.root, parts[0]["function"])):
        discovered = [_host_task(request, part, site) for part in parts]
    else:
        discovered = _kernel_tasks(request, site)
    return ordered(discovered, entry["tie"])


def _kernel_tasks(request: Request, site: Site) -> list[DiscoveredTask]:
    """Returns one task for each distinct key among the launches of the request's functions or captures."""
    entry = request.spec
    by_key: dict[str, list[ObservedLaunch]] = defaultdict(list)
    for part in entry["parts"]:
        if part.get("export"):
            raise InputError(f"`export` is for a function with a `config` parameter, which {part['function']} lacks")
        seen = [observe_captured(part, entry, site)] if "kernel" in part else observe_function(part, entry, site)
        for observed in seen:
            by_key[task_key(observed.launch, entry["buckets"])].append(observed)
    launches = [observations[0].launch for observations in by_key.values()]
    knobs = {name for launch in launches for name in launch.knobs()}
    sizes = {name for launch in launches for name in _scalar_arguments(launch)}
    named_constants = [] if entry["constants"] == "auto" else entry["constants"] or []
    for name in named_constants:
        fixed = {each for launch in launches for each in launch.constants}
        _require_known("constants", name, fixed, "constexpr that the host code fixes")
    _require_known_names(entry, knobs, sizes, named_constants)
    for name in entry["buckets"]:
        _require_known("buckets", name.lower(), {size.lower() for size in sizes}, "integer argument")
    has_several_kernels = len({launch.function.__name__ for launch in launches}) > 1
    if entry["work"] and has_several_kernels:
        raise InputError("work: the function launches several kernels, which one formula cannot describe")
    return [
        DiscoveredTask(
            _kernel_task(key, observations, request, site, has_several_kernels),
            sum(size_of(observed.launch) * observed.case.weight for observed in observations),
            observations[0].launch,
        )
        for key, observations in by_key.items()
    ]


def _kernel_task(
    key: str, observations: list[ObservedLaunch], request: Request, site: Site, has_several_kernels: bool
) -> Task:
    """Returns the task for one key, with a case for each observed launch."""
    entry, launch, spec = request.spec, observations[0].launch, observations[0].case.spec
    name, kernel = launch.function.__name__, kernel_fingerprint(launch.kernel)
    is_function = "function" in spec
    # The family's digest and the keys of the definition are stored, and serving reads them from pulled folders.
    workload = Workload(
        key=key,
        tuner="triton",
        name=f"{request.name}/{name}" if is_function and has_several_kernels else request.name,
        shape=bucketed(spec["shape"] if is_function else shape_of(launch), entry["buckets"]),
        family=digest(["triton", kernel, launch.autotuned]),
        definition={
            "name": name,
            "kernel": kernel,
            "autotuned": launch.autotuned,
            "keys": launch.keys,
            "arguments": bucketed(launch.task_arguments(), entry["buckets"]),
        },
    )
    if entry["work"]:
        launches = [
            (o.launch, _scalars(o.case.spec["shape"]) | _scalar_arguments(o.launch), o.case.weight)
            for o in observations
        ]
        workload["work"] = work_of(entry["work"], launches, site.hardware.device)
    own = launch.stock()
    # Pruning may differ between the launches of one task. Keep the configs that suit them all, if there are any.
    for other in (other for observed in observations for other in observed.launches[:8]):
        own = other.admitted(own) or own
    if not launch.autotuned:
        own = [{knob: config[knob] for knob in JIT_SPACE} for config in own]
    space = _kernel_space(entry, [each.launch for each in observations], own, _scalars(spec["shape"]), site)
    # A captured launch needs extra runs to find its outputs, and a function's other kernels must be compiled.
    is_slow = not is_function or spec["other_kernels"]
    return Task(
        workload,
        tuple(_with_shared_memory_limit(observed.case, site) for observed in observations),
        stock=tuple(own),
        spaces=(space,) if space else (),
        default_trials=default_trials(space, own),
        run_seconds=_RUN_SECONDS * (2 if is_slow else 1),
    )


def _kernel_space(entry: Json, launches: list[Launch], own: list[Json], shape: Json, site: Site) -> Json | None:
    """Returns what to search beyond a kernel's `own` configs: the entry's space, launch options, constants and code."""
    requested, launch = entry["space"] or _NO_SPACE, launches[0]
    named = {*requested["knobs"], *(name for config in requested["configs"] for name in config)}
    context = shape | _scalar_arguments(launch)
    constants = tunable_constants(launches, entry["constants"], [name.lower() for name in entry["buckets"]])
    is_open = not entry["space"] or requested["auto"]
    knobs = {name: constant["values"] for name, constant in constants.items()}
    knobs = {name: values for name, values in knobs.items() if not any(name in each for each in requested["configs"])}
    if not launch.autotuned and is_open:
        # `num_stages` only pipelines the loads of a dot. With constants to search too, it would repeat each binary.
        is_idle = entry["constants"] and not launch.mentions("dot")
        knobs |= {name: values for name, values in JIT_SPACE.items() if not (is_idle and name == "num_stages")}
    if launch.autotuned and requested["auto"]:
        knobs |= safe_widening(launches, own)
    requested = requested | {"knobs": knobs | requested["knobs"], "auto": requested["auto"] and launch.autotuned}
    bases = [with_own_values(config, constants) for config in own]
    space = fit_space(requested, bases, launch.knobs() | constants.keys(), context)
    space = space | {"constants": constants, "auto": is_open} if space and constants else space
    # On the interpreter no change of the code is faster, so one would win only by chance.
    by_default = entry["constants"] == "auto" and not launch.interpreted
    wanted = code_knobs(launch, site.hardware) if (by_default if entry["code"] is None else entry["code"]) else {}
    if code := {key: values for key, values in wanted.items() if key not in named}:
        space = (space or _NO_SPACE | {"context": context, "auto": True}) | {"code": code}
    return space


def _host_task(request: Request, part: Json, site: Site) -> DiscoveredTask:
    """Returns the task for one shape of a host function, which takes its config as a parameter."""
    entry, requested = request.spec, request.spec["space"]
    if not requested or requested["auto"] or entry["buckets"]:
        raise InputError(f"{part['function']} takes a `config`: it needs a `space` with values, and has no `buckets`")
    if key := next((key for key in ("constants", "code") if entry[key]), None):
        raise InputError(f"{part['function']} takes a `config`, which is all that is tuned: it has no `{key}`")
    knobs = {*requested["knobs"], *(name for config in requested["configs"] for name in config)}
    _require_known_names(entry, knobs, set())
    case, launches = observe_host_function(part, entry, site)
    export = part["export"]
    if export is None and launches and launches[-1].function.__name__ in TORCHAO_KERNELS:
        export = {"format": "torchao"} if knobs.issuperset(KNOBS["torchao"]) else None
    if export and (missing := [name for name in KNOBS[export["format"]] if name not in knobs]):
        raise InputError(f"export: {export['format']} needs {', '.join(missing)} in the space")
    stock, device = [], {}
    if export and export["format"] == "torchao":
        export = export | {"tensors": _torchao_layouts(launches)}
    elif export:
        own = own_launches(export["format"], launches, part["function"])
        stock = [launched_config(own, knobs)]  # so that no winner is slower than the project's own choice
        export = export_target(export, own)
        device = device_fields(export, part["export"]["device_name"], site.hardware)
    # The key leaves out the function's code: after an edit, a new key would collide with the old one in an export.
    # The configs are checked again instead. Winners are stored under this key, so "triton.host" must not change.
    family = digest(["triton.host", request.name, sorted({launch.function.__name__ for launch in launches})])
    key = digest([family, part["shape"], export])
    definition = {"export": export} | device
    workload = Workload(
        key=key, tuner="triton", name=request.name, shape=part["shape"], family=family, definition=definition
    )
    if entry["work"] and launches:
        workload["work"] = work_of(entry["work"], [(launches[-1], _scalars(part["shape"]), 1)], site.hardware.device)
    space = fit_space(requested, [], None, _scalars(part["shape"]))
    assert space
    task = Task(
        workload,
        (_with_shared_memory_limit(case, site),),
        stock=tuple(stock),
        spaces=(space,),
        default_trials=default_trials(space, stock),
    )
    return DiscoveredTask(task, sum(map(size_of, launches)))


def _torchao_layouts(launches: list[Launch]) -> list[list[object]]:
    """Returns the dtype, shape and strides of the last launch's tensors, in the order of torchao's cache key."""
    tensors = launch_tensors(launches[-1]) if launches else []
    if len(tensors) not in (3, 4):
        raise InputError("export: torchao needs the last launch to take the tensors a, b, c and, if scaled, the scales")
    in_key_order = [*tensors[:2], *tensors[3:], tensors[2]]
    return [[str(t.dtype).removeprefix("torch."), [*t.shape], [*t.stride()]] for t in in_key_order]


def _require_known_names(entry: Json, knobs: set[str], arguments: set[str], constants: Sequence[str] = ()) -> None:
    """Raises InputError if the entry's space, constraints or `tie` use a name that no kernel has."""
    space = entry["space"] or _NO_SPACE
    for name in (*space["knobs"], *(name for config in space["configs"] for name in config)):
        _require_known("space", name, knobs | {*constants}, "knob")
    for name in entry["tie"] or ():
        _require_known("tie", name, knobs, "knob")
    shape_keys = {name for part in entry["parts"] for name in part["shape"]}
    for name in (name for text in space["constraints"] for name in Constraint(text).names):
        _require_known("space.constraints", name, knobs | arguments | shape_keys, "knob, argument or shape key")


def _require_known(place: str, name: str, known: set[str], kind: str) -> None:
    if name not in known:
        hint = suggestion(name, known) or f"; there are {', '.join(sorted(known))}"
        raise InputError(f"{place}: no {kind} is called {name!r}{hint}")


def _with_shared_memory_limit(case: Case, site: Site) -> Case:
    """Adds the GPU's limit to the case, for the builders, which open no GPU."""
    if site.hardware.kind != "cuda":
        return case
    limit = torch.cuda.get_device_properties().shared_memory_per_block_optin
    return replace(case, spec=case.spec | {"shared_memory": limit})


def _scalar_arguments(launch: Launch) -> Json:
    return _scalars(launch.named)


def _scalars(values: Mapping[str, object]) -> Json:
    return {name: value for name, value in values.items() if type(value) in (bool, int, float, str)}
