"""Calling an entry's function the same way every time, and naming the tasks that it launches."""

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
from farm.tuners.triton.outputs import Answer, flaw_of, outputs_of


def seed() -> None:
    random.seed(0)
    numpy.random.seed(0)
    torch.default_generator.manual_seed(0)  # torch.manual_seed also records a traceback for each absent device
    torch.cuda.manual_seed_all(0)


def takes_config(function: Callable[..., Any]) -> bool:
    return "config" in inspect.signature(function).parameters


def bound_function(reference: str, spec: Json, site: Site, device: str | None = None) -> partial[Any]:
    function = load_object(site.root, reference)
    if not callable(function) or hasattr(function, "arg_names"):
        raise InputError(f"{reference} should be a Python function that launches kernels")
    config = {"config": None} if takes_config(function) else {}
    return partial(function, device=device or site.hardware.device, **config, **spec["shape"])


def reference_answer(spec: Json, site: Site) -> Answer | None:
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
    if flaw := flaw_of(outputs.values()):
        raise UncheckableError(flaw)
    return Answer(outputs, spec["precision"])


def bucketed(arguments: Json, buckets: dict[str, list[int]]) -> Json:
    """Sizes give way to the ranges that they fall in. A shape's `m` stands for a kernel's `M`."""
    ranges = dict(arguments)
    loosely = {name.lower(): bounds for name, bounds in buckets.items() if name not in arguments}
    for name, value in arguments.items():
        bounds = buckets.get(name) or loosely.get(name.lower(), [])
        if type(value) is int and value > 0 and (index := bisect_left(bounds, value)) < len(bounds):
            ranges[name] = {"from": bounds[index - 1] + 1 if index else 1, "to": bounds[index]}
    return ranges


def task_key(launch: Launch, buckets: dict[str, list[int]]) -> str:
    return launch.key(bucketed(launch.task_arguments(), buckets))
