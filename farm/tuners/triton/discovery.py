"""The tasks behind a request."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import torch

from farm.canonical import Json, digest
from farm.errors import InputError, suggestion
from farm.records.types import Workload
from farm.runtime.capture.arguments import tensors_in
from farm.runtime.capture.saving import shape_of, size_of
from farm.runtime.triton.fingerprint import kernel_fingerprint
from farm.runtime.triton.launch import Launch
from farm.tuners.protocol import Case, Request, Site, Task
from farm.tuners.sources import load_object
from farm.tuners.space import Constraint
from farm.tuners.triton.calls import bucketed, takes_config, task_key
from farm.tuners.triton.dry_run import Sighting, sight_captured, sight_function, sight_host_function
from farm.tuners.triton.exports import KNOBS, TORCHAO_KERNELS
from farm.tuners.triton.ordering import Found, ordered
from farm.tuners.triton.spaces import JIT_SPACE, default_trials, fit_space
from farm.tuners.triton.work import work_of

_RUN_SECONDS = 30


def discover(request: Request, site: Site) -> list[Task]:
    entry, parts = request.spec, request.spec["parts"]
    if "function" in parts[0] and takes_config(load_object(site.root, parts[0]["function"])):
        found = [_host_task(request, part, site) for part in parts]
    else:
        found = _kernel_tasks(request, site)
    return ordered(found, entry["tie"])


def _kernel_tasks(request: Request, site: Site) -> list[Found]:
    entry = request.spec
    by_key: dict[str, list[Sighting]] = defaultdict(list)
    for part in entry["parts"]:
        if part.get("export"):
            raise InputError(f"`export` is for a function with a `config` parameter, which {part['function']} lacks")
        seen = [sight_captured(part, entry, site)] if "kernel" in part else sight_function(part, entry, site)
        for sighting in seen:
            by_key[task_key(sighting.launch, entry["buckets"])].append(sighting)
    launches = [sightings[0].launch for sightings in by_key.values()]
    knobs = {name for launch in launches for name in launch.knobs()}
    sizes = {name for launch in launches for name in _numbers(launch)}
    _require_known_names(entry, knobs, sizes)
    for name in entry["buckets"]:
        _require_known("buckets", name.lower(), {size.lower() for size in sizes}, "integer argument")
    several = len({launch.function.__name__ for launch in launches}) > 1
    if entry["work"] and several:
        raise InputError("work: the function launches several kernels, which one formula cannot describe")
    return [
        Found(
            _kernel_task(key, sightings, request, site, several),
            sum(size_of(sighting.launch) * sighting.case.weight for sighting in sightings),
            sightings[0].launch,
        )
        for key, sightings in by_key.items()
    ]


def _kernel_task(key: str, sightings: list[Sighting], request: Request, site: Site, several: bool) -> Task:
    entry, launch, spec = request.spec, sightings[0].launch, sightings[0].case.spec
    name, kernel = launch.function.__name__, kernel_fingerprint(launch.kernel)
    is_function = "function" in spec
    workload = Workload(
        key=key,
        tuner="triton",
        name=f"{request.name}/{name}" if is_function and several else request.name,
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
        samples = [(s.launch, _scalars(s.case.spec["shape"]) | _numbers(s.launch), s.case.weight) for s in sightings]
        workload["work"] = work_of(entry["work"], samples, site.hardware.device)
    own = launch.stock()
    for other in (other for sighting in sightings for other in sighting.launches[:8]):
        own = other.admitted(own) or own
    asked = entry["space"]
    if not launch.autotuned and (asked is None or asked["auto"]):
        asked = (asked or {"knobs": {}, "configs": [], "constraints": []}) | {"auto": False}
        asked["knobs"] = JIT_SPACE | asked["knobs"]
    if not launch.autotuned:
        own = [{knob: config[knob] for knob in JIT_SPACE} for config in own]
    space = asked and fit_space(asked, own, launch.knobs(), _scalars(spec["shape"]) | _numbers(launch))
    is_slow = not is_function or spec["companions"]  # experiments on the arguments, or other kernels to compile
    return Task(
        workload,
        tuple(_on_device(sighting.case, site) for sighting in sightings),
        stock=tuple(own),
        spaces=(space,) if space else (),
        default_trials=default_trials(space, own),
        run_seconds=_RUN_SECONDS * (2 if is_slow else 1),
    )


def _host_task(request: Request, part: Json, site: Site) -> Found:
    entry, asked = request.spec, request.spec["space"]
    if not asked or asked["auto"] or entry["buckets"]:
        raise InputError(f"{part['function']} takes a `config`: it needs a `space` with values, and has no `buckets`")
    knobs = {*asked["knobs"], *(name for config in asked["configs"] for name in config)}
    _require_known_names(entry, knobs, set())
    case, launches = sight_host_function(part, entry, site)
    export = part["export"]
    if export is None and launches and launches[-1].function.__name__ in TORCHAO_KERNELS:
        export = {"format": "torchao"} if knobs.issuperset(KNOBS["torchao"]) else None
    if export and (missing := [name for name in KNOBS[export["format"]] if name not in knobs]):
        raise InputError(f"export: {export['format']} needs {', '.join(missing)} in the space")
    if export and export["format"] == "torchao":
        export = export | {"tensors": _torchao_layouts(launches)}
    # An edit makes its configs be checked again, under the same key: a new one would collide with the old in an export.
    family = digest(["triton.host", request.name, sorted({launch.function.__name__ for launch in launches})])
    key = digest([family, part["shape"], export])
    workload = Workload(
        key=key, tuner="triton", name=request.name, shape=part["shape"], family=family, definition={"export": export}
    )
    if entry["work"] and launches:
        workload["work"] = work_of(entry["work"], [(launches[-1], _scalars(part["shape"]), 1)], site.hardware.device)
    space = fit_space(asked, [], None, _scalars(part["shape"]))
    assert space
    task = Task(workload, (_on_device(case, site),), spaces=(space,), default_trials=default_trials(space, []))
    return Found(task, sum(map(size_of, launches)))


def _torchao_layouts(launches: list[Launch]) -> list[list[object]]:
    tensors = [*tensors_in([*launches[-1].named.values()])] if launches else []
    if len(tensors) not in (3, 4):
        raise InputError("export: torchao needs the last launch to take the tensors a, b, c and, if scaled, the scales")
    in_key_order = [*tensors[:2], *tensors[3:], tensors[2]]
    return [[str(t.dtype).removeprefix("torch."), [*t.shape], [*t.stride()]] for t in in_key_order]


def _require_known_names(entry: Json, knobs: set[str], arguments: set[str]) -> None:
    space = entry["space"] or {"knobs": {}, "configs": [], "constraints": []}
    for name in (*space["knobs"], *(name for config in space["configs"] for name in config)):
        _require_known("space", name, knobs, "knob")
    for name in entry["tie"] or ():
        _require_known("tie", name, knobs, "knob")
    shape_keys = {name for part in entry["parts"] for name in part["shape"]}
    for name in (name for text in space["constraints"] for name in Constraint(text).names):
        _require_known("space.constraints", name, knobs | arguments | shape_keys, "knob, argument or shape key")


def _require_known(place: str, name: str, known: set[str], kind: str) -> None:
    if name not in known:
        hint = suggestion(name, known) or f"; there are {', '.join(sorted(known))}"
        raise InputError(f"{place}: no {kind} is called {name!r}{hint}")


def _on_device(case: Case, site: Site) -> Case:
    if site.hardware.kind != "cuda":
        return case
    limit = torch.cuda.get_device_properties().shared_memory_per_block_optin
    return replace(case, spec=case.spec | {"shared_memory": limit})


def _numbers(launch: Launch) -> Json:
    return _scalars(launch.named)


def _scalars(values: Mapping[str, object]) -> Json:
    return {name: value for name, value in values.items() if type(value) in (bool, int, float, str)}
