"""Calls an entry's function the same way every time, and finds the tasks that its launches belong to."""

import inspect
import random
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
import torch

from farm.canonical import Json
from farm.errors import InputError
from farm.measure.outcomes import UncheckableError
from farm.runtime.triton.launch import Launch
from farm.tuners.protocol import Site
from farm.tuners.sources import load_object
from farm.tuners.triton.outputs import ExpectedOutputs, outputs_of, why_uncheckable


def seed() -> None:
    """Seeds every generator that the function may draw its inputs from."""
    random.seed(0)
    numpy.random.seed(0)
    torch.default_generator.manual_seed(0)  # torch.manual_seed also records a traceback for each absent device
    torch.cuda.manual_seed_all(0)


def takes_config(function: Callable[..., Any]) -> bool:
    """Tells whether this is a host function: one that takes its config as a parameter."""
    return "config" in inspect.signature(function).parameters


def bound_function(reference: str, spec: Json, site: Site, device: str | None = None) -> partial[Any]:
    """Loads the function that `reference` names, and binds the device, the case's shape and any `config=None`."""
    function = load_object(site.root, reference)
    if not callable(function) or hasattr(function, "arg_names"):
        raise InputError(f"{reference} should be a Python function that launches kernels")
    config = {"config": None} if takes_config(function) else {}
    return partial(function, device=device or site.hardware.device, **config, **spec["shape"])


def reference_outputs(spec: Json, site: Site) -> ExpectedOutputs | None:
    """Runs the case's reference function and returns its outputs, or None if the case has no reference."""
    if spec["reference"] is None:
        return None
    reference = bound_function(spec["reference"], spec, site)
    seed()
    try:
        outputs = outputs_of(reference())
    except Exception as error:
        raise InputError(f"{spec['reference']} failed on {spec['shape']}: {type(error).__name__}: {error}") from error
    if not outputs:
        raise InputError(f"{spec['reference']} returns no tensor")
    if uncheckable := why_uncheckable(outputs.values()):
        raise UncheckableError(uncheckable)
    return ExpectedOutputs(outputs, spec["precision"])


def bucketed(arguments: Json, buckets: dict[str, list[int]]) -> Json:
    """Replaces each size with the range of its bucket. A size above the last bound stays exact.

    Names match in any letter case, so that a shape's `m` is a kernel's `M`. The ranges are part of stored keys.
    """
    ranges = dict(arguments)
    by_lower_case = {name.lower(): bounds for name, bounds in buckets.items() if name not in arguments}
    for name, value in arguments.items():
        bounds = buckets.get(name) or by_lower_case.get(name.lower(), [])
        if type(value) is int and value > 0 and (index := bisect_left(bounds, value)) < len(bounds):
            ranges[name] = {"from": bounds[index - 1] + 1 if index else 1, "to": bounds[index]}
    return ranges


def task_key(launch: Launch, buckets: dict[str, list[int]]) -> str:
    """Returns the key of the launch's task, with its sizes put in the entry's buckets."""
    return launch.key(bucketed(launch.task_arguments(), buckets))
