"""Caches built kernels, and small facts about them, on disk, so that a program's next start compiles nothing.

A key is any JSON that names what the caller's result depends on. To every key this module adds farm's own source and
the libraries' versions, so an upgrade needs no version to be raised. A result that cannot be stored or read is a miss.
"""

import hashlib
import json
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import resources
from importlib.resources.abc import Traversable
from typing import Any

import torch
import tvm
import tvm_ffi
from tvm.target import Target

from farm.canonical import Json, canonical, digest
from farm.compiler.executor import machine_code
from farm.compiler.executor.cache_folder import cache_folder
from farm.compiler.tir.build import BuiltFunction, Layout, Packer
from farm.compiler.tir.nvrtc import NO_FAST_MATH
from farm.compiler.tir.toolchain import toolchain
from farm.hardware.classes import HardwareClass

_TVM_SETTINGS = ("TVM_CUDA_", "TVM_KERNEL_DEBUG")  # how the variables begin that change what TVM generates


def machine_key(hardware: HardwareClass, target: Target) -> Json:
    """Returns the part of a key that says which hardware the code is for, and which tools build it."""
    return {"class": hardware.name, "target": str(target), "toolchain": toolchain(hardware)}


def cached_function(key: Any, build: Callable[[], BuiltFunction]) -> BuiltFunction:
    """Returns the function that is stored under the key, or else builds and stores it. It is ready to be called."""
    return get_function(key) or put_function(key, build())


def cached_routine(name: Any, function: Callable[[], tvm.tirx.PrimFunc]) -> Any:
    """Returns a small, serial function of the executor's own, built for any CPU of this architecture."""

    def build() -> BuiltFunction:
        func = function().with_attrs({"global_symbol": "main", "s_tir": True})
        return BuiltFunction.from_scheduled((func, {}), Target("llvm"))

    return cached_function(["routine", name], build).main


def get_function(key: Any) -> BuiltFunction | None:
    """Loads the function that is stored under the key, if any. For a CPU's, call `share_torch_threads` first."""
    if data := cache_folder().get(_name("function", key)):
        with suppress(OSError):  # there may be no room for a temporary file
            return _loaded(json.loads(data))
    return None


def put_function(key: Any, built: BuiltFunction) -> BuiltFunction:
    """Stores a function that has just been built, and returns an equal one that is ready to be called.

    Use the result in place of `built`, whose first call would generate the same machine code a second time.
    """
    folder = cache_folder()
    if folder.is_writable():
        try:
            data = canonical(_saved(built)).encode()
            built = _loaded(json.loads(data))  # first, so that nothing is stored that does not load
        except Exception as error:  # TVM has no one type for what it cannot save or load
            folder.warn(f"cannot take a kernel ({str(error).strip()[-200:]})")
        else:
            folder.put(_name("function", key), data)
    _ = built.main
    return built


def get_value(key: Any) -> Any:
    """Returns the JSON value that is stored under the key, or None."""
    data = cache_folder().get(_name("value", key))
    return json.loads(data) if data else None


def put_value(key: Any, value: Any) -> None:
    """Stores a small JSON value. If it depends on the hardware, the key must say so, as with `machine_key`."""
    cache_folder().put(_name("value", key), json.dumps(value).encode())


def _name(kind: str, key: Any) -> str:
    settings = {name: os.environ[name] for name in os.environ if name.startswith(_TVM_SETTINGS)}
    settings.pop(NO_FAST_MATH, None)  # every build sets it, so a start that has built nothing yet would miss
    return digest([kind, key, _VERSIONS, settings])


def _saved(built: BuiltFunction) -> Json:
    return {
        "module": machine_code.to_json(built.module),
        "packers": [[index, x.name, x.key, _layout_json(x.layout)] for index, x in built.packers.items()],
        "scratch": [_layout_json(layout) for layout in built.scratch],
    }


def _loaded(saved: Json) -> BuiltFunction:
    module = machine_code.from_json(saved["module"])
    packers = {index: Packer(module, name, key, _layout(*layout)) for index, name, key, layout in saved["packers"]}
    built = BuiltFunction(module, packers, [_layout(*layout) for layout in saved["scratch"]])
    _ = built.main
    return built


def _layout_json(layout: Layout) -> list[Any]:
    return [layout.shape, str(layout.dtype).removeprefix("torch.")]


def _layout(shape: list[int], dtype: str) -> Layout:
    return Layout(tuple(shape), getattr(torch, dtype))


def _sources(folder: Traversable) -> Iterator[tuple[str, str]]:
    """Yields the name and the digest of each module in a package, wherever that is installed."""
    for each in sorted(folder.iterdir(), key=lambda each: each.name):
        if each.name.endswith((".py", ".pyc")) and each.is_file():
            yield each.name, hashlib.sha256(each.read_bytes()).hexdigest()
        elif each.name != "__pycache__" and each.is_dir():
            yield each.name, digest(list(_sources(each)))


# Read at import, since an upgrade may replace the files while this process goes on running the old ones.
_VERSIONS = {
    "farm": digest(list(_sources(resources.files("farm")))),
    "torch": str(torch.__version__),
    "tvm": tvm.__version__,
    "tvm_ffi": tvm_ffi.__version__,
    "machine": platform.machine(),
}
