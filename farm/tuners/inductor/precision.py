"""Finds whether a user's code allows TF32 products, and switches them on or off.

One child process serves many tasks, and a module's top level runs only in the first that imports it. So what each
import did to the setting is remembered, and done again whenever that module is imported again.
"""

import builtins
import importlib.util
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch

_Setting = tuple[bool, bool]  # whether products may lose bits on CUDA, and on a CPU
_set_by: dict[str, _Setting] = {}  # by a module's name and by its file: the setting that it left, if it changed that


def use_tf32(allowed: bool) -> None:
    """Switches TF32 products on or off. Each task does so before every use."""
    torch.set_float32_matmul_precision("high" if allowed else "highest")


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def current_setting() -> _Setting:
    return allows_tf32(), torch.backends.mkldnn.matmul.fp32_precision in ("tf32", "bf16")


def restore(setting: _Setting) -> None:
    """Puts back what `current_setting` returned, by the calls that a program would have made."""
    if setting != current_setting():
        use_tf32(setting[1])
        torch.backends.cuda.matmul.allow_tf32 = setting[0]


@contextmanager
def as_in_a_new_process(root: Path, place: str) -> Iterator[None]:
    """Runs a block that loads the user's function `place`, so that it leaves the setting that it would leave alone."""
    use_tf32(False)
    # With these, the setting for products follows PyTorch's general one again.
    torch.backends.fp32_precision = "none"
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"
    pending, stock_import, stock_execute = dict(_set_by), builtins.__import__, SourceFileLoader.exec_module

    def redo(modules: list[str]) -> None:
        for module in modules:
            if module in pending:
                restore(pending.pop(module))

    def import_(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        package = (globals or {}).get("__package__")
        full = importlib.util.resolve_name("." * level + name, package) if package else name
        redo([*_with_packages(full), *(f"{full}.{each}" for each in fromlist or ())])
        return stock_import(name, globals, locals, fromlist, level)

    def execute(loader: SourceFileLoader, module: ModuleType) -> None:
        before = current_setting()
        stock_execute(loader, module)
        if current_setting() != before:
            _set_by[module.__name__] = _set_by[str(Path(loader.path).resolve())] = current_setting()

    named = place.rpartition(":")[0]
    redo(_with_package_files((root / named).resolve()) if named.endswith(".py") else _with_packages(named))
    with ExitStack() as patched:
        patched.enter_context(mock.patch.object(SourceFileLoader, "exec_module", execute))
        if pending:
            patched.enter_context(mock.patch.object(builtins, "__import__", import_))
        yield


def _with_packages(name: str) -> list[str]:
    """Lists the modules that importing this one runs, in order."""
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def _with_package_files(path: Path) -> list[str]:
    """Lists the files that importing this one may run, in order."""
    return [*(str(folder / "__init__.py") for folder in reversed(path.parents)), str(path)]
