"""Switches a process, and those that it starts, to a pulled folder's winners, for `farm.apply` and `farm run`.

An environment variable carries the settings to subprocesses, where startup/sitecustomize.py calls `start`.
"""

import atexit
import json
import os
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Literal, get_args

from farm.errors import InputError
from farm.runtime.capture.session import CAPTURE_VARIABLE, CaptureSession
from farm.runtime.imports import when_imported
from farm.runtime.timing import TIMING_VARIABLE

if TYPE_CHECKING:
    from farm.runtime.folder import PulledFolder

OnMiss = Literal["stock", "nearest", "error"]

APPLY_VARIABLE = "FARM_APPLY"
SAVE_ARTIFACTS_VARIABLE = "FARM_SAVE_ARTIFACTS"

# The parts of PyTorch that the Triton hooks patch.
TRACER_MODULE = "torch._higher_order_ops.triton_kernel_wrap"
CACHE_MODULE = "torch._functorch._aot_autograd.autograd_cache"


class Activation:
    """Holds the settings of one `farm.apply` or `farm run`. `database` is the path of the pulled folder."""

    def __init__(self, database: str, on_miss: OnMiss, load_artifacts: bool = False, top_k: int = 1) -> None:
        self.database, self.on_miss, self.load_artifacts, self.top_k = database, on_miss, load_artifacts, top_k

    def as_variable(self) -> str:
        """Returns the settings as the value of `APPLY_VARIABLE`."""
        choice = {"database": str(self.folder.path), "on_miss": self.on_miss, "load_artifacts": self.load_artifacts}
        return json.dumps(choice | {"top_k": self.top_k})

    @cached_property
    def folder(self) -> "PulledFolder":
        """Reads the folder on first use, so that a subprocess which launches no kernel pays nothing."""
        from farm.runtime.folder import PulledFolder

        return PulledFolder(self.database)


_active: Activation | None = None
_listeners: list[Callable[[], None]] = []


def apply(
    database: str | os.PathLike[str],
    *,
    on_miss: OnMiss = "stock",
    save_misses: str | os.PathLike[str] | None = None,
    load_artifacts: bool = False,
    top_k: int = 1,
) -> None:
    """Runs this program's kernels, and those of its subprocesses, on the winners in the pulled folder `database`.

    A launch with no winner is reported once. It then runs stock autotuning, runs the winner of the nearest tuned
    shape, or raises MissError, as `on_miss` says. `save_misses` names a campaign of those launches to write at exit.
    Before that, a learned heuristic may answer: the fastest of its `top_k` configs runs, and 0 turns it off.
    `load_artifacts` loads Inductor's compiled caches from the folder: they are code, so trust it as you would code.
    """
    activate(database, on_miss, load_artifacts, top_k)
    if save_misses is not None:
        atexit.register(CaptureSession(Path(save_misses), misses_only=True).finish)
    start()


def activate(database: str | os.PathLike[str], on_miss: OnMiss, load_artifacts: bool = False, top_k: int = 1) -> None:
    """Checks the settings and the folder, and makes them the active ones here and in subprocesses.

    This process serves nothing from the folder until `start` is called.
    """
    global _active
    if on_miss not in get_args(OnMiss):
        raise InputError(f"on_miss is {on_miss!r}: use {', '.join(get_args(OnMiss))}")
    if type(top_k) is not int or top_k < 0:
        raise InputError(f"top_k is {top_k!r}: use a whole number, 0 or more")
    activation = Activation(os.fspath(database), on_miss, load_artifacts, top_k)
    os.environ[APPLY_VARIABLE] = activation.as_variable()
    _active = activation
    hook_subprocesses()


def active() -> Activation | None:
    """Returns the settings that are in force in this process, if any."""
    return _active


def hook_subprocesses() -> None:
    """Puts startup/sitecustomize.py first on PYTHONPATH, so that every Python subprocess calls `start`."""
    os.environ["PYTHONPATH"] = program_environment(os.environ)["PYTHONPATH"]


def program_environment(base: Mapping[str, str], activation: Activation | None = None) -> dict[str, str]:
    """Returns the variables of a program that has farm's hooks, and serves that activation's winners or none."""
    startup = str(Path(__file__).with_name("startup"))
    others = [folder for folder in base.get("PYTHONPATH", "").split(os.pathsep) if folder not in ("", startup)]
    variables = {name: value for name, value in base.items() if name != APPLY_VARIABLE}
    serving = {APPLY_VARIABLE: activation.as_variable()} if activation else {}
    return variables | serving | {"PYTHONPATH": os.pathsep.join([startup, *others])}


def start() -> None:
    """Starts serving, with the parent's settings if this process has none. It imports no framework itself."""
    global _active
    if _active is None and APPLY_VARIABLE in os.environ:
        _active = Activation(**json.loads(os.environ[APPLY_VARIABLE]))
    for listener in _listeners:
        listener()
    _hook_framework_imports()
    if CAPTURE_VARIABLE in os.environ:
        when_imported("torch", lambda _: _install("farm.runtime.capture.graphs.hooks"))


def on_change(listener: Callable[[], None]) -> None:
    """Registers a function to be called whenever `apply` is called from now on."""
    _listeners.append(listener)


@cache
def _hook_framework_imports() -> None:
    # These may import Triton. Its hooks can wait for them to finish only if they are watched from the start.
    for module in (TRACER_MODULE, CACHE_MODULE):
        when_imported(module, lambda _: None)
    when_imported("triton", lambda _: _install("farm.runtime.triton.hooks"))
    when_imported("torch._inductor.compile_fx", _on_inductor_import)
    if TIMING_VARIABLE in os.environ:
        _install("farm.runtime.timing.graphs")


def _on_inductor_import(_: ModuleType) -> None:
    on_change(_serve_inductor)
    _serve_inductor()


def _serve_inductor() -> None:
    """Installs the Inductor hooks if the folder has Inductor winners, or artifacts are to be loaded or saved.

    A folder that was pulled for other tuners promises nothing about Inductor, which is then left alone.
    """
    if _active and (
        _active.load_artifacts
        or SAVE_ARTIFACTS_VARIABLE in os.environ
        or any(section.tuner == "inductor" for section in _active.folder.sections())
    ):
        _install("farm.runtime.inductor.serving")


@cache
def _install(module: str) -> None:
    """Imports a module and calls its `install`, once."""
    import_module(module).install()
