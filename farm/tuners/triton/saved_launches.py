"""Turns a saved launch back into a live one, on its real buffers or on meta tensors.

A case's spec holds the saved launch as "sample", in the format of farm.runtime.capture.saving.
"""

import hashlib
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
import torch

from farm.canonical import Json
from farm.errors import InputError
from farm.runtime.capture.arguments import decode, meta_buffers
from farm.runtime.capture.grids import decode_grid
from farm.runtime.capture.locations import kernels_named
from farm.runtime.triton.fingerprint import python_function
from farm.runtime.triton.launch import Launch
from farm.tuners.sources import load_object
from farm.tuners.triton.scripts import load_definitions

_verified: set[tuple[Path, int, int]] = set()  # kernels share their tensors, and hashing is slower than reading


def load_kernel(spec: Json, root: Path) -> Any:
    """Imports the kernel of a case that has a saved launch."""
    sample = spec["sample"]
    if "function" in spec:
        load_object(root, spec["function"])
        home = sample["home"]
        container = load_object(root, f"{home['file'] or home['module']}:{home['name']}")
    else:
        container = _captured_container(spec["kernel"], sample, root)
    kernels = kernels_named(container, sample["function"], sample["autotuned"])
    spare = sample["home"].get("spare", {}).get(spec.get("kernel", "").rpartition(":")[2])
    if spare and len(kernels) <= sample["home"]["index"]:
        return load_object(root, f"{spare}:{sample['function']}")  # the program made it as it ran
    if not kernels:
        raise InputError(f"{spec.get('kernel')} no longer holds the kernel {sample['function']}: capture again")
    return kernels[min(sample["home"]["index"], len(kernels) - 1)]


def launch_on(kernel: Any, sample: Json, buffers: Sequence[torch.Tensor]) -> Launch:
    """Rebuilds the saved launch, with its tensors as views into `buffers`."""

    def decoded(value: Any) -> Any:
        return decode(value, buffers, lambda encoded: python_function(kernel).__globals__[encoded["global"]])

    kwargs = {name: decoded(value) for name, value in sample["kwargs"]}
    grid = decode_grid(sample["grid"]) if "grid" in sample else None
    return Launch(kernel, tuple(decoded(sample["args"])), kwargs | {"grid": grid, "warmup": False})


def meta_launch(spec: Json, root: Path) -> Launch:
    """Rebuilds a case's launch on tensors that hold no memory, which is enough to prune and to compile."""
    sizes = [buffer["bytes"] for buffer in spec["sample"]["buffers"]]
    return launch_on(load_kernel(spec, root), spec["sample"], meta_buffers(sizes))


def read_buffers(spec: Json, root: Path, device: str) -> list[torch.Tensor]:
    """Loads a captured launch's buffers onto the device, checking each against the SHA-256 in its name."""
    buffers = []
    for file in spec["files"]:
        status, content = (root / file).stat(), numpy.fromfile(root / file, numpy.uint8)
        if (version := (root / file, status.st_size, status.st_ctime_ns)) not in _verified:
            if hashlib.sha256(content.data).hexdigest() != Path(file).name:
                raise InputError(f"{file} does not match its checksum: capture again")
            _verified.add(version)
        buffers.append(torch.from_numpy(content).to(device, copy=True))
    return buffers


def _captured_container(reference: str, sample: Json, root: Path) -> Any:
    """Loads the module-level value that holds a captured kernel, without running the captured program."""
    sys.path += [folder for path in sample["paths"] if (folder := str((root / path).resolve())) not in sys.path]
    importlib.invalidate_caches()
    if not sample["home"]["script"]:
        return load_object(root, reference)
    file, _, name = reference.rpartition(":")
    package = sample["home"]["module"].rpartition(".")[0]
    try:
        return getattr(load_definitions((root / file).resolve(), (name, *sample["globals"]), package), name)
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot load {reference} apart from its program: {type(error).__name__}: {error}") from error
