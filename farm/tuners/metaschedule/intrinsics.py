"""Registers only a target's own tensor intrinsics: TVM's package parses those of every back end, for 40 seconds."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec, module_from_spec

import tvm
from tvm.target import Target

_PACKAGE = "tvm.s_tir.tensor_intrin"


def register_intrinsics(target: Target) -> None:
    with without_foreign_intrinsics():
        if target.kind.name == "cuda":
            import_module(f"{_PACKAGE}.cuda")
        elif tvm.target.codegen.target_has_features("avx512bw", target):
            import_module(f"{_PACKAGE}.x86")
            if tvm.target.codegen.target_has_features("avx512vnni", target):
                import_module(f"{__package__}.vnni")


@contextmanager
def without_foreign_intrinsics() -> Iterator[None]:
    """Inside, importing the package does not run its __init__. Afterwards the user's own import still does."""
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
