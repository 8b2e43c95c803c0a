"""Turns a PrimFunc into a workload, with its keys and the JSON that it is stored as, and back."""

import hashlib
import json
from functools import cache
from typing import Any

import tvm
import tvm_ffi
from tvm.tirx import PrimFunc

from farm.canonical import Json
from farm.compiler.tir.ffi import prepare_ffi
from farm.compiler.tir.toolchain import TUNER_NAME
from farm.errors import InputError
from farm.records.types import Workload

# These let a kernel call any function that is registered in the process, Python's too, or read a file into the build.
_FORBIDDEN = ("EnvFunc", "call_packed", "call_cpacked", "call_trace_packed", "pragma_import_")
SPLITS_FLOAT32 = "farm.splits_float32"  # marks a function whose product may keep only 15 bits of its operands
_PLAIN_TYPE_INDICES = (0, 1, 2, 3, 5)  # none, int, bool, float, dtype
_CONSTANTS = ("ir.IntImm", "ir.FloatImm")

prepare_ffi()  # here, since whatever makes a key, a trace or a kernel imports this module


def normalized(func: PrimFunc) -> PrimFunc:
    """Returns the copy of a function that is scheduled and hashed. It has only the attributes that shape its code."""
    attributes = {"global_symbol": "main", "tirx.noalias": True, "s_tir": True}
    if indices := layout_free(func):
        attributes["layout_free_buffers"] = indices
    if SPLITS_FLOAT32 in func.attrs:
        attributes[SPLITS_FLOAT32] = True
    # The copy must be deep. A Schedule that holds the only reference to a function rewrites its body in place, even
    # if another function shares that body.
    return tvm.s_tir.renew_defs(PrimFunc(func.params, func.body, func.ret_type).with_attrs(attributes))


def layout_free(func: PrimFunc) -> list[int]:
    """Returns the indices of the parameters that a schedule may repack ahead of time, which are the weights."""
    return sorted(int(index) for index in func.attrs.get("layout_free_buffers", ()))


def workload_key(func: PrimFunc) -> str:
    """Returns the digest that identifies a function in the database.

    It ignores the names of the function and its variables. It keeps those of blocks, since traces refer to them.
    """
    return _graph_digest(normalized(func), with_constants=True)


def workload_of(func: PrimFunc, name: str, shape: Json) -> Workload:
    """Returns the function's workload. Its family ignores constants, so it is the same for other sizes."""
    return {
        "key": workload_key(func),
        "tuner": TUNER_NAME,
        "name": name,
        "shape": shape,
        "family": _graph_digest(normalized(func), with_constants=False),
        "definition": to_definition(func),
    }


def to_definition(func: PrimFunc) -> Json:
    """Returns the module that stock MetaSchedule would store for `func`, so that it finds `func` in an export."""
    if "global_symbol" not in func.attrs:
        func = func.with_attr("global_symbol", "main")
    module = tvm.IRModule({"main": func.with_attr("tirx.noalias", True)})
    text = compact_json(tvm.ir.save_json(module))
    require_inert(text)
    return {"module": text}  # text, because TVM's JSON may hold infinities


def from_definition(definition: Json) -> PrimFunc:
    return normalized(load_function(definition["module"]))


def load_function(module_json: str) -> PrimFunc:
    """Parses TVM's JSON of a module with one PrimFunc. Raises InputError for any other, or for a forbidden call."""
    require_inert(module_json)
    module = tvm.ir.load_json(module_json)
    functions = list(module.functions.values()) if isinstance(module, tvm.IRModule) else []
    if len(functions) != 1 or not isinstance(functions[0], PrimFunc):
        raise InputError("the workload is not a module with one PrimFunc")
    return functions[0]


def compact_json(text: str) -> str:
    return json.dumps(json.loads(text), separators=(",", ":"))


def require_inert(text: str) -> None:
    """Raises InputError if TVM JSON, or a trace, names a way to call into the process or to read a file."""
    plain = compact_json(text)  # which undoes escapes
    if found := next((word for word in _FORBIDDEN if word in plain), None):
        raise InputError(f"it uses {found.rstrip('_')}, which stored functions and traces may not")


def _graph_digest(func: PrimFunc, with_constants: bool) -> str:
    """Returns a Merkle hash of TVM's JSON graph. Variables are numbered in order, so their names do not count."""
    graph = json.loads(tvm.ir.save_json(func))
    nodes = graph["nodes"]
    digests: dict[int, str] = {}
    variables: dict[int, int] = {}

    def content(index: int) -> Any:
        kind, data = nodes[index]["type"], nodes[index].get("data")
        if kind == "ffi.Array":
            return [digests[child] for child in data]
        if kind == "ffi.Map":
            return sorted(zip(*[(digests[child] for child in data)] * 2, strict=True))
        if not isinstance(data, dict):
            return data
        if kind in _CONSTANTS and not with_constants:
            return None
        fields = {name: value for name, value in data.items() if name != "span"}
        if kind == "ir.Var":
            return [variables.setdefault(index, len(variables)), digests[fields["ty"]]]
        return {name: value if name in _plain_fields(kind) else digests[value] for name, value in fields.items()}

    for index, node in enumerate(nodes):  # children come first
        digests[index] = hashlib.sha256(json.dumps([node["type"], content(index)], sort_keys=True).encode()).hexdigest()
    return digests[graph["root_index"]]


@cache
def _plain_fields(kind: str) -> frozenset[str]:
    """Returns the fields of a type that TVM's JSON holds by value. Each other field is the index of a node."""
    info, fields = tvm_ffi.core._lookup_or_register_type_info_from_type_key(kind), []
    while info is not None:
        fields += info.fields
        info = info.parent_type_info
    return frozenset(field.name for field in fields if field.field_static_type_index in _PLAIN_TYPE_INDICES)
