"""Encodes the functions that a graph calls and the constants that it passes, and decodes them.

A function is stored as the place where a worker can import it, so it has to belong to an installed package.
"""

import math
import sys
from contextlib import suppress
from enum import Enum
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

from farm.canonical import Json
from farm.runtime.capture.session import UnreplayableError
from farm.runtime.triton.fingerprint import is_installed

_OWN_NAMESPACES = ("aten", "prims", "inductor", "mkldnn", "onednn", "profiler", "quantized", "streams")
# Where PyTorch keeps the functions that do not know their own place.
_HOLDERS = ("", "Tensor.", "nn.functional.", "_VF.", "_C.", "_C._nn.", "_C._functorch.", "_C.TensorBase.")


def encode_constant(value: Any) -> Any:
    """Encodes anything but a node or a container, or raises UnreplayableError."""
    if isinstance(value, Enum):
        return _imported(type(value), f".{value.name}")
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, complex):
        return {"complex": str(value)}
    if value is Ellipsis:
        return {"module": "builtins", "attribute": "Ellipsis"}
    if isinstance(value, torch.device):
        return {"device": value.type}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"module": "torch", "attribute": str(value).removeprefix("torch.")}
    if isinstance(value, OpOverload | OpOverloadPacket):
        return {"operator": str(value), "module": _registering_module(value)}
    if isinstance(value, HigherOrderOperator):
        if value.name().startswith("triton_kernel"):
            raise UnreplayableError("it launches a Triton kernel of the program's own")
        return {"higher_order": value.name(), "module": type(value).__module__}
    if callable(value) and hasattr(value, "__name__"):
        return _imported(value)
    raise UnreplayableError(f"it holds a constant of type {type(value).__name__}")


def decode_constant(value: Any) -> Any:
    match value:
        case {"float": text}:
            return float(text)
        case {"complex": text}:
            return complex(text)
        case {"device": kind}:
            return torch.device(kind, torch.cuda.current_device() if kind == "cuda" else None)
        case {"operator": name, "module": module}:
            # Dynamo writes an optimizer's steps with operators that Inductor adds to `prims`.
            import_module("torch._inductor.inductor_prims" if name.startswith("prims.") else module)
            return attrgetter(name)(torch.ops)
        case {"higher_order": name, "module": module}:
            import_module(module)
            return getattr(torch.ops.higher_order, name)
        case {"module": module, "attribute": name}:
            return attrgetter(name)(import_module(module))
        case dict():
            raise ValueError(f"unknown constant {value}")
    return value


def _imported(value: Any, member: str = "") -> Json:
    """Returns the module and the attribute that lead to a function or a class."""
    name, module = value.__name__, getattr(value, "__module__", None)
    places = [(module, getattr(value, "__qualname__", name)), (module, name), *(("torch", x + name) for x in _HOLDERS)]
    for module, attribute in places:
        with suppress(AttributeError):
            if _is_importable(module) and attrgetter(attribute)(sys.modules[module or ""]) == value:
                return {"module": module, "attribute": attribute + member}
    raise UnreplayableError(f"it calls {name}, which no installed package has")


def _registering_module(operator: Any) -> str:
    """Returns the module whose import makes an operator known."""
    namespace, name = str(operator).split(".")[:2]
    if "c10d" in namespace or namespace in ("_dtensor", "symm_mem"):
        raise UnreplayableError(f"it communicates with other ranks ({name})")
    if namespace in _OWN_NAMESPACES:
        return "torch"
    definition = torch._library.custom_ops.OPDEFS.get(f"{namespace}::{name}")
    module = definition._init_fn.__module__ if definition else namespace
    if not _is_importable(module):
        raise UnreplayableError(f"it calls the operator {namespace}::{name}, which no installed package has")
    return module


def _is_importable(module: str | None) -> bool:
    if module not in sys.modules or module in ("__main__", "__mp_main__"):
        return False
    return module.partition(".")[0] == "torch" or is_installed(getattr(sys.modules[module], "__file__", None))
