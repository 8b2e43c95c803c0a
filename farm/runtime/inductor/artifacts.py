"""Saves and loads Inductor's compiled caches in a pulled folder. They hold pickles and code, so both are opt-in.

CLASS/inductor-artifacts/NAME.bin is what one process compiled, and NAME.json the environment that it is for.
"""

import atexit
import hashlib
import json
import os
import sys
import warnings
from functools import cache
from pathlib import Path

import torch

from farm.canonical import Json, canonical
from farm.errors import MissWarning
from farm.hardware.classes import HardwareClass
from farm.hardware.devices import device_class
from farm.runtime.activation import SAVE_ARTIFACTS_VARIABLE, Activation
from farm.runtime.inductor.toolchain import toolchain

_FOLDER = "inductor-artifacts"

_compiled_for: set[HardwareClass] = set()


@cache
def before_compiling(activation: Activation, hardware: HardwareClass) -> bool:
    """Arranges to save artifacts at exit, and loads the folder's, if asked to. Returns whether any were loaded."""
    if SAVE_ARTIFACTS_VARIABLE in os.environ:
        if not _compiled_for:
            atexit.register(_save, Path(os.environ[SAVE_ARTIFACTS_VARIABLE]))
        _compiled_for.add(hardware)
    return activation.load_artifacts and _load(activation, hardware)


def _environment(classes: set[HardwareClass]) -> Json:
    return {"python": sys.implementation.cache_tag, "classes": {each.name: toolchain(each) for each in classes}}


def _load(activation: Activation, hardware: HardwareClass) -> bool:
    """Loads this very class's artifacts, whichever others the folder accepts, and says whether there were any."""
    files = activation.folder.files
    fitting = [_environment({hardware}), _environment({hardware, device_class("cpu")})]
    described = [name for name in files if name.startswith(f"{hardware}/{_FOLDER}/") and name.endswith(".json")]
    names = [name.removesuffix(".json") for name in described if json.loads(files[name]) in fitting]
    loaded = [torch.compiler.load_cache_artifacts(files[f"{name}.bin"]) for name in names]
    if not any(loaded):
        why = f"{activation.folder.path} holds no compiled artifacts for {canonical(fitting[0])}"
        warnings.warn(f"farm: torch.compile: {why}; compiling afresh", MissWarning, stacklevel=1)
    return any(loaded)


def _save(root: Path) -> None:
    """Writes what this process has compiled under `root`, in the folder of its GPU's class if it used one."""
    if saved := torch.compiler.save_cache_artifacts():
        main_class = max(_compiled_for, key=lambda each: (each.kind == "cuda", each.name))
        path = root / main_class.name / _FOLDER / hashlib.sha256(saved[0]).hexdigest()[:16]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".bin").write_bytes(saved[0])
        path.with_suffix(".json").write_text(canonical(_environment(_compiled_for)))
