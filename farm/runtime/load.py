"""Implements `farm.load`, which returns the winner of an `op:` or `tir:` entry as a callable on torch tensors."""

import json
import os
from typing import Any

import torch

from farm.canonical import Json
from farm.compiler.executor.code_cache import cached_function, machine_key
from farm.compiler.operators import catalog
from farm.compiler.operators.catalog import Operator
from farm.compiler.operators.functions import operator_function
from farm.compiler.templates.choice import schedule_candidate
from farm.compiler.tir.build import BuiltFunction
from farm.compiler.tir.openmp import share_torch_threads
from farm.compiler.tir.targets import runtime_threads, target_for
from farm.compiler.tir.toolchain import TUNER_NAME, toolchain
from farm.compiler.tir.workloads import from_definition, workload_key
from farm.errors import InputError, MissError
from farm.hardware.classes import HardwareClass
from farm.hardware.devices import device_class
from farm.records.types import names_of
from farm.runtime.capture.session import CaptureSettings
from farm.runtime.folder import PulledFolder, PulledWinner, ServedWinners
from farm.runtime.loaded_kernels import FunctionKernel, OperatorKernel

_OPTIONS = ("dtype", "bias", "activation")
_MAX_LISTED = 20


def load(
    directory: str | os.PathLike[str], workload: str, /, *, device: str | torch.device | None = None, **shape: Any
) -> FunctionKernel:
    """Builds the winner that a pulled folder holds for this machine. Raises MissError if it holds none.

    `workload` is the entry's name: by default that of its op or function. `shape` needs as many keys as tell its
    shapes apart, and for an op may include dtype, bias and activation. Without a `device`, the winner is the
    current GPU's where the folder has one, and otherwise the CPU's.
    """
    folder, reasons = PulledFolder(directory), []
    for chosen in _devices(folder, device):
        hardware = device_class(chosen, runtime_threads)
        served = folder.winners(TUNER_NAME, hardware, toolchain(hardware))
        if found := _find(served, workload, shape):
            return _build_kernel(*found, served.hardware, chosen)
        reasons.append(served.why_empty or f"For {served.hardware}, {folder.path} holds {_listing(served, workload)}")
    _save_miss(workload, shape, _devices(folder, device)[0])
    raise MissError(f"no winner for {_describe(workload, shape)}. " + "\n".join(reasons))


def _save_miss(op: str, shape: Json, device: torch.device) -> None:
    """Logs an entry for a built-in operator, if the program is being captured. Other functions are the user's code."""
    if settings := CaptureSettings.in_force():
        extents, options = _extents_and_options(shape)
        try:
            catalog.operator(op, extents, **options)
        except InputError as error:
            settings.log({"refused": _describe(op, shape), "why": f"it is no built-in operator: {error}"})
        else:
            hardware = device_class(device, runtime_threads).name
            settings.log({"op": op, "name": op, "hardware": [hardware], **options, "shapes": [extents]})


def _extents_and_options(shape: Json) -> tuple[Json, Json]:
    extents = {key.lower(): value for key, value in shape.items() if key not in _OPTIONS}
    return extents, {key: shape[key] for key in _OPTIONS if key in shape}


def _devices(folder: PulledFolder, device: str | torch.device | None) -> list[torch.device]:
    """Returns the devices to look for a winner on, in order of preference."""
    if device is not None:
        chosen = [torch.device(device)]
        if chosen[0].type != "cpu" and not (chosen[0].type == "cuda" and torch.cuda.is_available()):
            raise InputError(f"this process has no device {str(device)!r} that farm can use")
    elif any(hardware.kind == "cuda" for hardware in folder.classes) and torch.cuda.is_available():
        chosen = [torch.device("cuda"), torch.device("cpu")]
    else:
        chosen = [torch.device("cpu")]
    return [torch.empty(0, device=each).device for each in chosen]  # with the index that its tensors have


def _find(served: ServedWinners, name: str, shape: Json) -> tuple[PulledWinner, Operator | None] | None:
    """Returns the winner that the name and shape select, and its operator if it is a built-in one.

    Returns None if there is none, and raises InputError if there are several.
    """
    matches = [
        winner
        for winner in served.by_key.values()
        if any(each["name"] == name and _matches(winner, each["shape"], shape) for each in names_of(winner.workload))
    ]
    operators = [_operator_of(winner) for winner in matches]
    if len(matches) == 1 and operators[0]:
        return matches[0], operators[0]
    # Equal functions are tuned once, under one name, so an op is also looked up by what it computes. Options that
    # were left out have their defaults then.
    if len(matches) < 2 or all(operators):
        found = _find_operator(served, next((operator.op for operator in operators if operator), name), shape)
        if found and (not matches or found[0] in matches):
            return found
    if len(matches) > 1:
        raise InputError(f"{_describe(name, shape)} could be any of:" + _lines(matches))
    return (matches[0], None) if matches else None


def _find_operator(served: ServedWinners, op: str, shape: Json) -> tuple[PulledWinner, Operator] | None:
    """Builds the operator's function for this shape, and looks its key up, whichever name it was tuned under."""
    extents, options = _extents_and_options(shape)
    try:
        operator = catalog.operator(op, extents, **options).suited_to(served.hardware)
    except InputError:
        return None
    winner = served.by_key.get(workload_key(operator_function(operator)))
    return (winner, operator) if winner else None


def _matches(winner: PulledWinner, entry_shape: Json, shape: Json) -> bool:
    """Says whether each key of `shape` has that value in the entry's shape, or in the winner's operator."""
    if operator := _operator_of(winner):
        known = operator.shape | {key: getattr(operator, key) for key in _OPTIONS}
        readers = {"dtype": catalog.dtype_named, "activation": catalog.activation_named}
        shape = {key.lower(): readers[key](value) if key in readers else value for key, value in shape.items()}
    else:
        known = {}
    return all(
        any(key in stored and _as_json(value) in _spellings(stored[key]) for stored in (entry_shape, known))
        for key, value in shape.items()
    )


def _spellings(value: Any) -> list[Any]:
    """Returns the ways in which a user may write a stored value. A square window may be one number."""
    return [value, value[0]] if isinstance(value, list) and len(value) == 2 and value[0] == value[1] else [value]


def _as_json(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return list(value) if isinstance(value, tuple) else value


def _operator_of(winner: PulledWinner) -> Operator | None:
    stored = winner.workload["definition"].get("operator")
    return Operator(**stored) if stored else None


def _build_kernel(
    winner: PulledWinner, operator: Operator | None, hardware: HardwareClass, device: torch.device
) -> FunctionKernel:
    if device.type == "cpu":
        share_torch_threads(runtime_threads())
    func, target = from_definition(winner.workload["definition"]), target_for(hardware)
    key = ["loaded kernel", winner.workload["definition"], winner.candidate, machine_key(hardware, target)]

    def build() -> BuiltFunction:
        return BuiltFunction.from_scheduled(
            schedule_candidate(func, winner.workload["definition"], winner.candidate, hardware),
            target,
            checks_arguments=False,  # the kernel's wrapper does
            # TVM's own workspace pool knows no streams, and may free what a CUDA graph still points at.
            takes_scratch=device.type == "cuda",
        )

    built = cached_function(key, build)
    if operator:
        return OperatorKernel(winner, func, built, device, operator)
    return FunctionKernel(winner, func, built, device)


def _listing(served: ServedWinners, name: str) -> str:
    """Counts and lists the winners for the message of a miss, those called `name` first."""
    winners = sorted(served.by_key.values(), key=lambda w: (w.workload["name"] != name, w.workload["name"]))
    return f"{len(winners)}:{_lines(winners)}"


def _lines(winners: list[PulledWinner]) -> str:
    lines = []
    for winner in winners[:_MAX_LISTED]:
        operator = _operator_of(winner)
        options = {key: getattr(operator, key) for key in _OPTIONS if getattr(operator, key, None)}
        lines.append(_describe(winner.workload["name"], winner.workload["shape"] | options))
    if len(winners) > _MAX_LISTED:
        lines.append(f"and {len(winners) - _MAX_LISTED} more")
    return "".join(f"\n  {line}" for line in lines)


def _describe(name: str, shape: Json) -> str:
    return f"{name}({', '.join(f'{key}={json.dumps(value, default=str)}' for key, value in shape.items())})"
