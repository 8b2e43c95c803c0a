"""Runs one part of a request far enough to see which kernels it launches, and with what."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from farm.canonical import Json, digest
from farm.errors import InputError, suggestion
from farm.runtime.capture.arguments import UnreplayableError, tensors_in
from farm.runtime.capture.saving import outline_launch
from farm.runtime.triton.fingerprint import host_fingerprint, kernel_fingerprint
from farm.runtime.triton.intercept import Arguments, Keywords, handled_by
from farm.runtime.triton.launch import Launch
from farm.tuners.protocol import Case, Site
from farm.tuners.sources import load_object
from farm.tuners.triton.calls import bound_function, seed, task_key
from farm.tuners.triton.function_runner import Steering
from farm.tuners.triton.host_config_runner import Watching
from farm.tuners.triton.memory import Allocations, Undo
from farm.tuners.triton.outputs import outputs_of, precision_of
from farm.tuners.triton.saved_launches import launch_on, load_kernel, read_buffers

_MOST_ATTEMPTS = 4
_PROBE_SECONDS = 30


@dataclass
class Sighting:
    """One case of one task. A host-side config has no single launch, so that is its last one, if any."""

    launch: Launch
    case: Case
    launches: list[Launch]


class _Scout(Steering):
    """With no `index` it launches no task, since any config may hang; otherwise each kernel's config at `index`."""

    def __init__(self, jit: bool, index: int | None) -> None:
        super().__init__(jit)
        self._index, self._reads_at_first_skip = index, 0
        self.allocations, self.undo = Allocations(None), Undo()
        self.tasks: list[Launch] = []
        self.everything: list[Launch] = []
        self.was_misled = False

    def jit(self, kernel: Any, args: Arguments, kwargs: Keywords) -> Any:
        if self._jit:
            return super().jit(kernel, args, kwargs)
        self.everything.append(Launch(kernel, args, kwargs))
        return None if self._index is None and self.tasks else super().jit(kernel, args, kwargs)

    def call(self, function: Callable[[], Any]) -> Any:
        seed()
        with handled_by(self), self.allocations:
            return function()

    def steer(self, launch: Launch) -> Any:
        if not self.tasks:
            self._reads_at_first_skip = self.allocations.host_reads
        self.tasks.append(launch)
        self.everything.append(launch)
        if self._index is None:
            self.was_misled |= self.allocations.host_reads > self._reads_at_first_skip
            launch.kernel.best_config = launch.own_configs[0]
            return None
        config = launch.own_configs[self._index % len(launch.own_configs)]
        self.undo.note(launch)
        launch.reset(config)
        return launch.run(config)


def sight_function(part: Json, entry: Json, site: Site) -> list[Sighting]:
    scout = _scout(part, entry, site)
    by_key: dict[str, list[Launch]] = {}
    for launch in scout.tasks:
        by_key.setdefault(task_key(launch, entry["buckets"]), []).append(launch)
    if not by_key:
        hint = "; `jit: true` tunes its plain kernels" if scout.everything else ""
        raise InputError(f"{part['function']} launches no @triton.autotune kernel for {part['shape']}{hint}")
    common = part | {
        "jit": entry["jit"],
        "buckets": entry["buckets"],
        "precision": precision_of(scout.everything, site.hardware.device, entry["tolerance"]),
        "takes_addresses": any(launch.mentions("pointer_type") for launch in scout.tasks),
    }
    # The function's text need not name its kernels: they may sit in a dict, an object or a library.
    kernels = sorted(set(map(host_fingerprint, {id(each.kernel): each.kernel for each in scout.tasks}.values())))
    sightings = []
    for key, launches in by_key.items():
        companions = {other: theirs[0].stock() for other, theirs in by_key.items() if other != key}
        own = {"companions": companions, "resets": launches[0].resets, "sample": _outline(launches[0])}
        case = _function_case(common | own, entry, site, kernels, weight=len(launches))
        sightings.append(Sighting(launches[0], case, launches))
    return sightings


def sight_host_function(part: Json, entry: Json, site: Site) -> tuple[Case, list[Launch]]:
    function, undo = bound_function(part["function"], part, site), Undo()
    try:
        for _ in range(2):  # the first call may also build what the function caches
            watching = Watching(site.hardware.device, 0, undo)
            seed()
            with handled_by(watching), Allocations(0):
                returned = function()
    except Exception as error:
        raise _failure(part, error, " with config=None") from error
    undo.rewind()
    _require_result(returned, part)
    precision = precision_of(watching.launches, site.hardware.device, entry["tolerance"])
    kernels = sorted({kernel_fingerprint(launch.kernel) for launch in watching.launches})
    spec = part | {"host": True, "resets": False, "precision": precision}
    return _function_case(spec, entry, site, kernels, weight=1), watching.launches


def sight_captured(part: Json, entry: Json, site: Site) -> Sighting:
    sample, kernel = part["sample"], load_kernel(part, site.root)
    launch = launch_on(kernel, sample, read_buffers(part, site.root, site.hardware.device))
    if len(launch.args) > len(kernel.arg_names):
        raise InputError(f"the parameters of {part['kernel']} have changed: capture again")
    for name, rule in entry["compare"].items():
        if name not in kernel.arg_names:
            raise InputError(f"compare: {sample['function']} has no {name!r}{suggestion(name, kernel.arg_names)}")
        for tensor in tensors_in(launch.named.get(name)) if isinstance(rule, dict) else ():
            if not all(-tensor.dim() <= axis < tensor.dim() for axis in rule["sum"]):
                raise InputError(f"compare: {name} has shape {[*tensor.shape]}, and so no axes {rule['sum']}")
    inputs = digest([sample["args"], sample["kwargs"], sample["buffers"]])
    verdict = digest([inputs, sample["grid"], host_fingerprint(kernel), entry["compare"], entry["tolerance"]])
    spec = part | {
        "compare": entry["compare"],
        "resets": launch.resets,
        "precision": precision_of([launch], site.hardware.device, entry["tolerance"]),
    }
    return Sighting(launch, Case(inputs, "agreement", verdict, spec, part["share"]), [launch])


def _scout(part: Json, entry: Json, site: Site) -> _Scout:
    """A dry run will do, unless the host code looks at what the kernels computed."""
    function, errors = bound_function(part["function"], part, site), []
    for index in (None, *range(_MOST_ATTEMPTS)):
        scout = _Scout(entry["jit"], index)
        # CUDA does not survive a fork. The last attempt has no limit, for a function that is merely slow.
        is_probed = site.hardware.kind == "interpreter" and index not in (None, _MOST_ATTEMPTS - 1)
        if is_probed and not _returns(partial(scout.call, function), entry["timeouts"]["run"] or _PROBE_SECONDS):
            continue
        try:
            returned = scout.call(function)
        except Exception as error:
            errors.append(error)
            if not scout.tasks:
                break
            continue
        finally:
            scout.undo.rewind()
        if not scout.was_misled:
            _require_result(returned, part)
            return scout
    raise _failure(part, errors[-1]) from errors[-1]


def _returns(call: Callable[[], Any], seconds: float) -> bool:
    """Whether it neither hangs nor crashes, as tried in a copy of this process."""
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, seconds)
            call()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] == 0


def _failure(part: Json, error: Exception, how: str = "") -> InputError:
    return InputError(f"{part['function']} failed on {part['shape']}{how}: {type(error).__name__}: {error}")


def _require_result(returned: Any, part: Json) -> None:
    if not outputs_of(returned):
        raise InputError(f"{part['function']} returns no tensor, so nothing could be checked")


def _function_case(spec: Json, entry: Json, site: Site, kernels: list[str], weight: float) -> Case:
    inputs = digest([spec["function"].rpartition(":")[2], spec["shape"]])
    code = [host_fingerprint(load_object(site.root, spec[role])) for role in ("function", "reference") if spec[role]]
    check = "reference" if spec["reference"] else "agreement"
    return Case(inputs, check, digest([inputs, code, kernels, entry["tolerance"]]), spec, weight)  # type: ignore[arg-type]


def _outline(launch: Launch) -> Json | None:
    """What a builder needs, if it can find the kernel without running the function."""
    with suppress(UnreplayableError):
        outline, encoder = outline_launch(launch)
        home = outline["home"]
        home["file"] = None if "." in home["module"] else home["file"]
        return outline | {"buffers": [{"bytes": end - start} for start, end in encoder.layout()]}
    return None
