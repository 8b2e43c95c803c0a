"""Makes TVM work with whichever apache-tvm-ffi is installed. Importing this imports no framework.

A type can say how its objects are hashed and compared as keys, with a C function pointer or with an FFI function. The
pointers' signatures changed after the release that TVM's wheel was built with, so under a later one each library calls
the other's wrongly, and saving any function as JSON crashes. FFI functions are called alike by all releases.
"""

import ctypes
import operator
import os
import subprocess
import sys
from functools import cache
from importlib import metadata

from farm.errors import FarmError

_BUILT_WITH = "0.1.14"
_TESTED = (_BUILT_WITH, "0.1.15", "0.1.16")
_HOOKS = ("__any_hash__", "__any_equal__")


class _Bytes(ctypes.Structure):
    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t))


class _Value(ctypes.Structure):
    _fields_ = (("type_index", ctypes.c_int32), ("padding", ctypes.c_uint32), ("content", ctypes.c_void_p))


class _Column(ctypes.Structure):
    _fields_ = (("values", ctypes.POINTER(_Value)), ("size", ctypes.c_int32), ("first", ctypes.c_int32))


@cache
def prepare_ffi() -> None:
    """Adapts this process to the installed apache-tvm-ffi. Raises FarmError if TVM cannot work with it."""
    if problem := ffi_problem():
        raise FarmError(problem)
    if _release() != _BUILT_WITH:
        replace_key_hooks()


@cache
def ffi_problem() -> str | None:
    """Returns why TVM cannot work with the installed apache-tvm-ffi, or None if it can.

    A release that farm was never tested with is tried in another process, since a mismatch is a crash.
    """
    if (release := _release()) in _TESTED:
        return None
    command = [sys.executable, "-c", f"import {__name__} as ffi; ffi.replace_key_hooks(); ffi.exercise()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if done.returncode == 0:
        return None
    cause = "it crashes" if done.returncode < 0 else done.stderr.strip().rpartition("\n")[2]
    advice = f"pip install 'apache-tvm-ffi=={_BUILT_WITH}.*'"
    return f"TVM does not work with apache-tvm-ffi {release}: {cause}. Run {advice}"


def replace_key_hooks() -> None:
    """Replaces the function pointers that hash and compare keys with FFI functions that give the same answers."""
    import tvm  # noqa: F401, since it registers its types
    import tvm_ffi

    replacements = {
        "ir.PrimType": (lambda key: hash(str(key.dtype)), tvm_ffi.structural_equal),
        "ffi.StructuralKey": (lambda key: key.hash_i64, tvm_ffi.get_global_func("ffi.StructuralKeyEqual")),
        "ffi.BigInt": (hash, operator.eq),
    }
    column_of = ctypes.CDLL(tvm_ffi.libinfo.find_libtvm_ffi()).TVMFFIGetTypeAttrColumn
    column_of.restype = ctypes.POINTER(_Column)
    for type_key, functions in replacements.items():
        index = tvm_ffi.core._object_type_key_to_index(type_key)
        for hook, function in zip(_HOOKS, functions, strict=True):
            if index is not None and isinstance(tvm_ffi.core._lookup_type_attr(index, hook), ctypes.c_void_p):
                column = column_of(ctypes.byref(_Bytes(hook.encode(), len(hook)))).contents
                column.values[index - column.first] = _Value()  # a hook can only be registered where there is none
                tvm_ffi.core._register_type_attr(index, hook, tvm_ffi.convert(function))


def exercise() -> None:
    """Saves, loads, builds and runs a small function, and raises if any step goes wrong."""
    import numpy
    import tvm

    given = tvm.te.placeholder((4,), "float32")
    func = tvm.te.create_prim_func([given, tvm.te.compute((4,), lambda index: given[index] + 1)])
    loaded = tvm.ir.load_json(tvm.ir.save_json(func))
    tvm.ir.assert_structural_equal(loaded, func)
    tensors = [tvm.runtime.tensor(numpy.zeros(4, "float32")) for _ in range(2)]
    tvm.compile(loaded, "llvm")(*tensors)
    numpy.testing.assert_array_equal(tensors[1].numpy(), 1)


def _release() -> str:
    """Returns the first three parts of apache-tvm-ffi's version."""
    try:
        return ".".join(metadata.version("apache-tvm-ffi").split(".")[:3])
    except metadata.PackageNotFoundError:
        return "absent"
