"""Registers only the tensor intrinsics that are needed. Importing TVM's package parses them all, in 40 seconds."""

import ast
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

import tvm
from tvm.s_tir import TensorIntrin
from tvm.target import Target

_PACKAGE = "tvm.s_tir.tensor_intrin"
_CUDA_MODULE = f"{_PACKAGE}.cuda"
_USUAL_CUDA = re.compile(r"wmma_(fill|sync)_16x16x16_.*|wmma_(load|store)_16x16x16_\w+?(_a|_b|_b_trans)?_shared_dyn")


def register_intrinsics(target: Target, names: Iterable[str] | None = None) -> None:
    """Registers the target's tensor intrinsics with TVM.

    On CUDA it registers only `names`, which by default are all that farm's own schedules may use.
    """
    with without_foreign_intrinsics():
        if target.kind.name == "cuda":
            _register_cuda(names)
        elif tvm.target.codegen.target_has_features("avx512bw", target):
            import_module(f"{_PACKAGE}.x86")
            if tvm.target.codegen.target_has_features("avx512vnni", target):
                import_module("farm.tuners.metaschedule.vnni")  # pulled manifests name it, so it lives there


@contextmanager
def without_foreign_intrinsics() -> Iterator[None]:
    """Lets TVM's intrinsics package be imported without running its `__init__`, which loads those of every target.

    That holds only inside the block. A later import by the user's program still runs it.
    """
    if _PACKAGE in sys.modules:
        yield
        return
    spec = find_spec(_PACKAGE)
    assert spec
    sys.modules[_PACKAGE] = module_from_spec(spec)
    try:
        yield
    finally:
        del sys.modules[_PACKAGE]


def _register_cuda(names: Iterable[str] | None) -> None:
    if _CUDA_MODULE in sys.modules:
        return
    registrations = _cuda_registrations()
    for name in filter(_USUAL_CUDA.fullmatch, registrations) if names is None else names:
        if name.startswith("mma_"):  # these also need the functions that the module registers
            import_module(_CUDA_MODULE)
        elif name in registrations and TensorIntrin.get(name, allow_missing=True) is None:
            registrations[name]()


@cache
def _cuda_registrations() -> dict[str, Callable[[], None]]:
    """Returns, for the name of each of TVM's CUDA intrinsics, a function that registers it.

    It runs a private copy of TVM's CUDA module, and defers each of its hundred calls of `TensorIntrin.register`.
    """
    spec = find_spec(_CUDA_MODULE)
    assert spec and spec.origin
    namespace: dict[str, Any] = {"__name__": f"{__name__}.cuda"}
    registrations: dict[str, Callable[[], None]] = {}
    for statement in ast.parse(Path(spec.origin).read_text()).body:
        if isinstance(statement, ast.FunctionDef):
            statement.decorator_list = []
        run = partial(exec, compile(ast.Module([statement], []), spec.origin, "exec"), namespace)
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name("TensorIntrin"), "register"), [name, *_])):
                registrations[namespace[name.id] if isinstance(name, ast.Name) else ast.literal_eval(name)] = run
            case _:
                run()
    # The program may yet import the module itself, and TVM refuses a name twice.
    register = TensorIntrin.register
    TensorIntrin.register = staticmethod(
        lambda name, desc, impl, override=False: register(name, desc, impl, override or name in registrations)
    )
    return registrations
