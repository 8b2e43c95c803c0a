"""Parses and checks the backend's options."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from farm.compiler.executor.cache_folder import cache_folder
from farm.errors import InputError
from farm.runtime.activation import active

_SCHEDULERS = ("default", "meta_schedule", "auto_scheduler")


@dataclass(frozen=True)
class BackendOptions:
    """Holds the `options` of `torch.compile(model, backend="farm")`, which docs/models.md describes."""

    database: str | None = None
    strict: bool = False
    opt_level: int | None = None
    trials: int = 64
    scheduler: str = "default"
    keep_pytorch: bool = True
    cuda_graphs: bool = True


def parse_options(given: Mapping[str, Any]) -> BackendOptions:
    """Checks the user's options, and fills in what the environment and `farm.apply` say.

    None stands for an option's default. Raises InputError for an unknown option or a bad value.
    """
    known = [field.name for field in fields(BackendOptions)]
    if unknown := sorted(set(given) - set(known)):
        raise InputError(f"the farm backend has no option {unknown[0]!r}; it has {', '.join(known)}")
    chosen = {name: value for name, value in given.items() if value is not None}
    chosen.setdefault("scheduler", os.environ.get("TVM_SCHEDULER") or "default")
    if "database" not in chosen and (activation := active()):
        chosen = {"strict": activation.on_miss == "error"} | chosen | {"database": activation.folder.path}
    cache_folder()  # a bad FARM_CACHE_SIZE would otherwise pass for kernels that cannot be built
    options = BackendOptions(**chosen)
    for name, valid, expected in (
        ("database", isinstance(options.database, str | os.PathLike | None), "the path of a pulled folder"),
        ("opt_level", options.opt_level is None or _is_integer(options.opt_level, 0, 3), "0, 1, 2 or 3"),
        ("trials", _is_integer(options.trials, 1, 2**31), "a positive integer"),
        ("scheduler", options.scheduler in _SCHEDULERS, f"one of {', '.join(_SCHEDULERS)}"),
        *(
            (x, isinstance(getattr(options, x), bool), "True or False")
            for x in ("strict", "keep_pytorch", "cuda_graphs")
        ),
    ):
        if not valid:
            raise InputError(f"option {name!r} of the farm backend should be {expected}, not {chosen[name]!r}")
    if options.scheduler == "auto_scheduler":
        warnings.warn("TVM has removed auto_scheduler (Ansor), so farm tunes with meta_schedule", stacklevel=2)
        chosen["scheduler"] = "meta_schedule"
    if options.database is not None:
        chosen["database"] = os.path.abspath(os.path.expanduser(options.database))
    return BackendOptions(**chosen)


def _is_integer(value: Any, least: int, most: int) -> bool:
    return type(value) is int and least <= value <= most
