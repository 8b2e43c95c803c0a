"""Writes FX graphs as JSON, and reads ATen graphs back with the fake tensors that tracing gave them.

The JSON names only operators and functions that are listed here, and whatever it cannot express raises UnsavableError.
"""

import operator
import sys
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.utils._sympy import functions

from farm.canonical import Json, canonical

Hints = Mapping[sympy.Symbol, sympy.Integer]  # the value of each symbol in the call that is being compiled

_NAMESPACES = ("aten", "prims")
_LIBRARIES = ("torch", "_operator", "builtins", "math")  # whose functions mean the same in every process
_PYTHON = {x.__name__: x for x in (torch.sym_max, torch.sym_min, torch.sym_sum)}
_PYTHON |= {name: getattr(operator, name) for name in ("getitem", "add", "sub", "mul", "floordiv", "mod", "neg")}
_SYMPY = (
    sympy.Add,
    sympy.Mul,
    sympy.Pow,
    sympy.Eq,
    sympy.Ne,
    sympy.Lt,
    sympy.Le,
    sympy.Gt,
    sympy.Ge,
    sympy.And,
    sympy.Or,
)
_TORCH = (functions.FloorDiv, functions.Mod, functions.PythonMod, functions.Max, functions.Min)
_EXPRESSIONS = {kind.__name__: kind for kind in (*_SYMPY, *_TORCH)}
_NAMED = (torch.dtype, torch.layout, torch.memory_format)
_MAX_CONSTANT = 4096  # in elements


class UnsavableError(Exception):
    """Raised for a graph that has a part with no form in JSON."""


def describe_dynamo_graph(module: fx.GraphModule) -> list[Any]:
    """Returns all that one of Dynamo's graphs does. It may call only PyTorch's and Python's own functions."""
    writer = _Writer(module)

    def target(node: fx.Node) -> Any:
        if node.op in ("placeholder", "output", "call_method"):
            return node.op == "call_method" and node.target
        if isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return _operator_name(node.target)
        home, name = getattr(node.target, "__module__", None) or "", getattr(node.target, "__name__", "")
        if home.partition(".")[0] not in _LIBRARIES or getattr(sys.modules.get(home), name, None) is not node.target:
            raise UnsavableError(node.target)
        return [home, name]

    return [[x.op, target(x), writer.value(x.args), writer.value(x.kwargs)] for x in module.graph.nodes]


def describe_example(value: Any) -> Any:
    """Returns all that tracing can see of a tensor or a number, or of a sequence of those."""
    if isinstance(value, list | tuple):
        return list(map(describe_example, value))
    if isinstance(value, torch.SymInt):
        return {"size": expression_to_json(value.node.expr)}
    if value is None or type(value) is int:
        return value
    if not torch.is_tensor(value) or value.layout != torch.strided or value.is_conj() or value.is_neg():
        raise UnsavableError(type(value))
    place = describe_example([value.shape, value.stride(), value.storage_offset()])
    return {"tensor": [_name_in_torch(value.dtype), str(value.device), *place]}


def expression_to_json(expression: sympy.Basic) -> Any:
    if expression.is_Integer or expression.is_Symbol:
        return int(expression) if expression.is_Integer else expression.name
    if _EXPRESSIONS.get(name := type(expression).__name__) is not type(expression):
        raise UnsavableError(expression)
    return [name, *map(expression_to_json, expression.args)]


def expression_from_json(saved: Any, hints: Hints) -> sympy.Basic:
    if isinstance(saved, list):
        return _EXPRESSIONS[saved[0]](*(expression_from_json(part, hints) for part in saved[1:]))
    return {symbol.name: symbol for symbol in hints}[saved] if isinstance(saved, str) else sympy.Integer(saved)


def aten_to_json(module: fx.GraphModule) -> list[Any]:
    writer = _Writer(module)

    def target(node: fx.Node) -> Any:
        if node.op == "get_attr":
            return _constant_to_json(getattr(module, node.target))
        if node.op != "call_function":
            return None
        if isinstance(node.target, torch._ops.OpOverload):
            return _operator_name(node.target)
        if _PYTHON.get(name := getattr(node.target, "__name__", "")) is not node.target:
            raise UnsavableError(node.target)
        return name

    def example(node: fx.Node) -> Any:
        return None if node.op in ("get_attr", "output") else describe_example(node.meta.get("val"))

    return [[x.op, target(x), writer.value(x.args), writer.value(x.kwargs), example(x)] for x in module.graph.nodes]


def aten_from_json(saved: list[Any], mode: FakeTensorMode, hints: Hints) -> fx.GraphModule:
    """Rebuilds a graph. Its fake tensors belong to `mode`, and its sizes are in the symbols of `hints`."""
    graph, constants, reader = fx.Graph(), {}, _Reader(mode, hints)
    for number, (kind, target, args, kwargs, example) in enumerate(saved):
        name = f"node{number}"
        if kind == "get_attr":
            constants[name] = value = _constant_from_json(*target)
        else:
            value = reader.example(example)
        target = _function_named(target) if kind == "call_function" else name
        reader.nodes.append(node := graph.create_node(kind, target, reader.value(args), reader.value(kwargs), name))
        node.meta["val"] = value
    return fx.GraphModule(constants, graph)


class _Writer:
    """Writes the arguments of one graph's nodes."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._numbers = {node: number for number, node in enumerate(module.graph.nodes)}

    def value(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if isinstance(value, list):
            return list(map(self.value, value))
        if isinstance(value, fx.Node):
            return {"node": self._numbers[value]}
        if isinstance(value, tuple):
            return {"tuple": self.value(list(value))}
        if isinstance(value, dict):
            return {"dict": [[self.value(name), self.value(each)] for name, each in value.items()]}
        if isinstance(value, slice):
            return {"slice": self.value([value.start, value.stop, value.step])}
        if isinstance(value, _NAMED):
            return {"torch": _name_in_torch(value)}
        if type(value) in (float, torch.device) or value is Ellipsis:
            return {type(value).__name__: str(value)}
        raise UnsavableError(type(value))


class _Reader:
    """Reads the arguments and the examples of an ATen graph's nodes. Equal examples are made only once."""

    def __init__(self, mode: FakeTensorMode, hints: Hints) -> None:
        self.nodes: list[fx.Node] = []
        self._mode, self._hints = mode, hints
        self._examples: dict[str, Any] = {}

    def value(self, saved: Any) -> Any:
        match saved:
            case {"node": number}:
                return self.nodes[number]
            case {"tuple": items}:
                return tuple(map(self.value, items))
            case {"dict": items}:
                return {name: self.value(each) for name, each in items}
            case {"torch": name}:
                return _from_torch(name)
            case {"float": text}:
                return float(text)
            case {"device": text}:
                return torch.device(text)
            case dict():
                raise UnsavableError(saved)
        return list(map(self.value, saved)) if isinstance(saved, list) else saved

    def example(self, saved: Any) -> Any:
        if not isinstance(saved, dict):
            return list(map(self.example, saved)) if isinstance(saved, list) else saved
        if (key := canonical(saved)) not in self._examples:
            self._examples[key] = self._size(saved["size"]) if "size" in saved else self._tensor(*saved["tensor"])
        return self._examples[key]

    def _size(self, saved: Any) -> Any:
        expression = expression_from_json(saved, self._hints)
        return self._mode.shape_env.create_symintnode(expression, hint=int(expression.xreplace(self._hints)))

    def _tensor(self, dtype: str, device: str, *place: Any) -> torch.Tensor:
        shape, strides, offset = self.example(list(place))
        with self._mode:
            if isinstance(offset, int) and not offset:
                return torch.empty_strided(shape, strides, dtype=_from_torch(dtype), device=device)
            size = sum((n * stride for n, stride in zip(shape, strides, strict=True)), offset + 1)
            return torch.empty(size, dtype=_from_torch(dtype), device=device).as_strided(shape, strides, offset)


def _operator_name(target: Any) -> str:
    if str(target).partition(".")[0] not in _NAMESPACES:
        raise UnsavableError(target)
    return str(target)


def _function_named(name: str) -> Any:
    if name in _PYTHON:
        return _PYTHON[name]
    namespace, packet, overload = _operator_name(name).split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def _name_in_torch(value: Any) -> str:
    return str(value).removeprefix("torch.")


def _from_torch(name: str) -> Any:
    if not isinstance(value := getattr(torch, name), _NAMED):
        raise UnsavableError(name)
    return value


def _constant_to_json(tensor: Any) -> list[Any]:
    if type(tensor) is not torch.Tensor or tensor.numel() > _MAX_CONSTANT or not tensor.is_contiguous():
        raise UnsavableError("a constant that is large, or no plain tensor")
    described: Json = describe_example(tensor)
    return [*described["tensor"][:3], tensor.flatten().view(torch.uint8).tolist()]


def _constant_from_json(dtype: str, device: str, shape: list[int], data: list[int]) -> torch.Tensor:
    return torch.tensor(data, dtype=torch.uint8, device=device).view(_from_torch(dtype)).view(shape)
