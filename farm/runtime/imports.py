"""Runs a callback once the program has imported a module, so that farm never imports a framework first."""

import importlib.util
import sys
import threading
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from farm.errors import FallbackWarning, FarmError

Callback = Callable[[ModuleType], object]

_waiting: dict[str, list[Callback]] = {}
_loading: set[str] = set()  # those of them whose code is running now


def when_imported(name: str, callback: Callback) -> None:
    """Calls back as soon as the module's own code has run, or at once if it is already imported.

    Callbacks use private parts of the module, which may move. One that fails is reported, and the import goes on.
    """
    if name in sys.modules and name not in _loading:
        _call_back(callback, name, sys.modules[name])
        return
    _waiting.setdefault(name, []).append(callback)
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)


def _call_back(callback: Callback, name: str, module: ModuleType) -> None:
    try:
        callback(module)
    except FarmError:  # such as a damaged folder, which the user must mend
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        message = f"farm: its hook into {name} failed, so that part runs as it would without farm: {cause}"
        try:
            warnings.warn(message, FallbackWarning, stacklevel=1)
        except FallbackWarning:  # the program turns warnings into errors, but its import is not at fault
            print(message, file=sys.stderr)


class _ImportWatcher(threading.local):
    """Stands first on `sys.meta_path`, and wraps the loader of each module that a callback waits for."""

    searching = False  # in this thread; `importlib.util.find_spec` asks this finder too

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec and spec.loader:
            spec.loader = _NotifyingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _NotifyingLoader:
    """Runs a module with its real loader, and then the callbacks that wait for it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        _loading.add(name := module.__spec__.name)
        try:
            self._loader.exec_module(module)
        finally:
            _loading.discard(name)
        for callback in _waiting.pop(name, []):
            _call_back(callback, name, module)


_WATCHER = _ImportWatcher()
