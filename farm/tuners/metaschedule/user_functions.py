"""Loads the user's function of a `tir:` entry, and makes its task."""

import inspect
from types import CodeType, FunctionType
from typing import Any

import tvm
from tvm import ir, tirx
from tvm.tirx import PrimFunc

from farm.canonical import Json, digest
from farm.compiler.tir.dataflow import find
from farm.compiler.tir.workloads import workload_of
from farm.errors import InputError
from farm.tuners.metaschedule.tasks import RANDOM_INPUTS, make_case, make_task
from farm.tuners.protocol import Request, Site, Task
from farm.tuners.sources import load_object


def user_task(request: Request, site: Site) -> Task:
    place, shape = request.spec["tir"], request.shape
    helpers = {key: request.spec[key] for key in ("reference", "inputs") if request.spec[key]}
    code = digest({key: _code_of(load_object(site.root, name), set()) for key, name in helpers.items()})
    inputs = {"inputs": helpers["inputs"], "shape": shape} if "inputs" in helpers else RANDOM_INPUTS
    case = make_case(inputs, extras=helpers, code=code if helpers else "")
    loaded = load_object(site.root, place)
    try:
        func = _prim_func(loaded, shape)
        workload = workload_of(func, request.name, shape)
        workload["definition"]["needs_inputs"] = "inputs" in helpers
        return make_task(func, workload, case, site)
    except InputError as error:
        raise InputError(f"{place}: {error}") from error


def _prim_func(loaded: Any, shape: Json) -> PrimFunc:
    """Returns the PrimFunc for a shape, given a PrimFunc, a module with one, or a function that returns either."""
    if callable(loaded) and not isinstance(loaded, PrimFunc | tvm.IRModule):
        try:
            loaded, shape = loaded(**shape), {}
        except Exception as error:
            raise InputError(f"failed on shape {shape}: {type(error).__name__}: {error}") from error
    if isinstance(loaded, tvm.IRModule) and len(loaded.functions) == 1:
        (loaded,) = loaded.functions.values()
    if not isinstance(loaded, PrimFunc):
        raise InputError(f"expected a PrimFunc, or a function that returns one, but got {type(loaded).__name__}")
    return _specialized(loaded, shape) if shape else loaded


def _specialized(func: PrimFunc, shape: Json) -> PrimFunc:
    """Gives the function's symbolic extents and scalar parameters the shape's values, by name."""
    buffers = [param for param in func.params if isinstance(param.ty, tirx.BufferType)]
    scalars = [param for param in func.params if not isinstance(param.ty, tirx.BufferType)]
    known = {variable.name for variable in scalars + find([buffer.shape for buffer in buffers], ir.Var)}
    for key, value in shape.items():
        if key not in known:
            raise InputError(f"it has no variable {key!r} (it has {', '.join(sorted(known)) or 'a fixed shape'})")
        if not isinstance(value, int | float):
            raise InputError(f"{key} should be a number, not {value!r}")

    def bound(value: Any) -> Any:
        is_given = isinstance(value, ir.Var) and value.name in shape
        return tirx.const(shape[value.name], str(value.ty)) if is_given else value

    values = {scalar: bound(scalar) for scalar in scalars if scalar.name in shape}
    for buffer in buffers:
        values[buffer] = tirx.decl_buffer([bound(extent) for extent in buffer.shape], buffer.dtype, buffer.name)
    return func.specialize(values)


def _code_of(value: Any, seen: set[int]) -> Any:
    """Returns what decides a function's results, to be hashed into the check's digest.

    That is its source, and the constants and functions of its module that it uses. A library's functions count only
    with their own source. `seen` holds the ids of the functions that have been visited.
    """
    if isinstance(value, bool | int | float | str | tuple | list | dict):
        return repr(value) if " at 0x" not in repr(value) else None
    function = inspect.unwrap(value) if callable(value) else None
    if not isinstance(function, FunctionType) or id(function) in seen:
        return getattr(value, "__name__", type(value).__name__)
    seen.add(id(function))
    used = {name: function.__globals__[name] for name in _names_used(function.__code__) if name in function.__globals__}
    is_library = "site-packages" in function.__code__.co_filename
    parts = {} if is_library else {name: _code_of(item, seen) for name, item in sorted(used.items())}
    return [inspect.getsource(function), parts]


def _names_used(code: CodeType) -> set[str]:
    """Returns the global and attribute names that the code uses, those in its nested functions included."""
    return set(code.co_names).union(*(_names_used(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
