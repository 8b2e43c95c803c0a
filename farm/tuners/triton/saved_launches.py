"""Turns a saved launch back into a live one, on real buffers or on stand-ins."""

import hashlib
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from farm.canonical import Json
from farm.errors import InputError
from farm.runtime.capture.arguments import decode, stand_in_buffers
from farm.runtime.capture.grids import decode_grid
from farm.runtime.capture.locations import namesakes_in
from farm.runtime.triton.fingerprint import python_function
from farm.runtime.triton.launch import Launch
from farm.tuners.sources import load_object
from farm.tuners.triton.scripts import load_definitions


def load_kernel(spec: Json, root: Path) -> Any:
    """The kernel of a case that has a `sample`."""
    sample = spec["sample"]
    if "function" in spec:
        load_object(root, spec["function"])
        home = sample["home"]
        holder = load_object(root, f"{home['file'] or home['module']}:{home['name']}")
    else:
        holder = _captured_holder(spec["kernel"], sample, root)
    kernels = namesakes_in(holder, sample["function"], sample["autotuned"])
    if not kernels:
        raise InputError(f"{spec.get('kernel')} no longer holds the kernel {sample['function']}: capture again")
    return kernels[min(sample["home"]["index"], len(kernels) - 1)]


def launch_on(kernel: Any, sample: Json, buffers: Sequence[torch.Tensor]) -> Launch:
    def revived(value: Any) -> Any:
        return decode(value, buffers, lambda encoded: python_function(kernel).__globals__[encoded["global"]])

    kwargs = {name: revived(value) for name, value in sample["kwargs"]}
    grid = decode_grid(sample["grid"]) if "grid" in sample else None
    return Launch(kernel, tuple(revived(sample["args"])), kwargs | {"grid": grid, "warmup": False})


def stand_in_launch(spec: Json, root: Path) -> Launch:
    sizes = [buffer["bytes"] for buffer in spec["sample"]["buffers"]]
    return launch_on(load_kernel(spec, root), spec["sample"], stand_in_buffers(sizes))


def read_buffers(spec: Json, root: Path, device: str) -> list[torch.Tensor]:
    buffers = []
    for file in spec["files"]:
        content = bytearray((root / file).read_bytes())
        if hashlib.sha256(content).hexdigest() != Path(file).name:
            raise InputError(f"{file} does not match its checksum: capture again")
        flat = torch.frombuffer(content, dtype=torch.uint8) if content else torch.empty(0, dtype=torch.uint8)
        buffers.append(flat.to(device, copy=True))
    return buffers


def _captured_holder(reference: str, sample: Json, root: Path) -> Any:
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
