"""Imports TVM in a third of its usual time. Importing this imports no framework.

One third goes to `ml_dtypes`, which TVM needs only to exchange narrow floats with NumPy. Another goes to the backtrace
of TVM's first C++ error, which reads the symbols of every loaded library. TVM catches such errors when it tries
its distributed runtime, which the wheel loads too late for that, and as it names operators for its printer.
"""

import sys
from functools import partial
from importlib import import_module
from typing import Any
from unittest import mock

from farm.runtime.imports import when_imported

_OPTIONAL = ("ml_dtypes", "tvm.runtime.disco")


def import_tvm() -> None:
    """Imports TVM, unless it is imported already. The program can still import the optional parts later."""
    if "tvm" in sys.modules:
        return
    when_imported("tvm.tirx.script.builder.ir", _name_operators_without_errors)
    hidden = [name for name in _OPTIONAL if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None makes an import fail
    try:
        tensors = vars(import_module("tvm.runtime._tensor"))
    finally:
        for name in hidden:
            del sys.modules[name]
    tensors["ml_dtypes"] = tensors.get("ml_dtypes") or _LateDtypes()


class _LateDtypes:
    """Stands for `ml_dtypes` in TVM's `Tensor.numpy`, and imports it when that needs it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("ml_dtypes"), name)


def _name_operators_without_errors(builder: Any) -> None:
    """Has an unknown operator, or one that is named already, raise its error in Python. TVM catches either."""
    name_all, operators = builder._register_script_namespace_printer_names, builder.ir.Op
    named = {"tirx.s_tir.ldg32"}  # which TVM names beforehand

    def get(unnamed: set[str], name: str) -> None:
        unnamed.remove(name)
        named.add(name)

    def name_known(*args: Any) -> None:
        with mock.patch.object(operators, "get", partial(get, set(operators.list_op_names()) - named)):
            name_all(*args)

    builder._register_script_namespace_printer_names = name_known
