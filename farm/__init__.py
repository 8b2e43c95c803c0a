"""Distributed, checked kernel tuning. Importing this package imports no framework."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from farm.errors import FarmError, InputError, MissError, MissWarning

if TYPE_CHECKING:
    from farm.api import tune
    from farm.compiler.executor.weights import refresh
    from farm.results.pulling import pull
    from farm.runtime.activation import apply
    from farm.runtime.heuristics.pulled import load_heuristic
    from farm.runtime.load import load

__version__ = "0.1.0"
__all__ = [
    "FarmError",
    "InputError",
    "MissError",
    "MissWarning",
    "apply",
    "load",
    "load_heuristic",
    "pull",
    "refresh",
    "tune",
]

_HOMES = {
    "refresh": "farm.compiler.executor.weights",
    "tune": "farm.api",
    "pull": "farm.results.pulling",
    "apply": "farm.runtime.activation",
    "load": "farm.runtime.load",
    "load_heuristic": "farm.runtime.heuristics.pulled",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'farm' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
