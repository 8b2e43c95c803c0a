"""Identifies a function by what it computes, whatever its module, path, line, layout, comments and config list.

A function's outline is its syntax tree as JSON, with the values that it names written out in place. Its fingerprint is
the digest of that outline.

Stored data depends on every detail of an outline, and of `describe`: kernel fingerprints are part of the winners' keys,
and host fingerprints are part of the check digests. A change here loses winners, or has them checked again.
"""

import ast
import inspect
import linecache
import math
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from farm.canonical import canonical, digest

Definition = ast.FunctionDef | ast.Lambda

_UNRESOLVED = object()


def layers(kernel: Any) -> Iterator[Any]:
    """Yields a kernel and the kernels that it wraps, from the outside in, ending with the jit function."""
    while not isinstance(kernel, FunctionType):
        yield kernel
        kernel = kernel.fn


def python_function(kernel: Any) -> FunctionType:
    """Returns the Python function beneath a kernel's autotuner, heuristics and jit wrappers."""
    return list(layers(kernel))[-1].fn


def is_triton_function(value: Any) -> bool:
    """Tells whether the value is a jit function or a wrapper of one, without importing Triton."""
    names = {base.__name__ for base in type(value).__mro__ if str(base.__module__).startswith("triton.")}
    return not names.isdisjoint({"KernelInterface", "JITCallable"})


@cache
def kernel_outline(function: FunctionType) -> str:
    """Returns a jit function's outline as text, which includes its jit callees and its constant globals."""
    return canonical(_Outliner(host=False).function(function))


def kernel_fingerprint(kernel: Any) -> str:
    return _outline_digest(python_function(kernel))


@cache
def _outline_digest(function: FunctionType) -> str:
    return digest(kernel_outline(function))


def host_fingerprint(value: Any) -> str:
    """Returns the fingerprint of a Python function, or of a kernel with its heuristics and hooks.

    It also covers the user's functions, constants and kernels that those name.
    """
    outliner = _Outliner(host=True)
    is_function = not is_triton_function(value) and isinstance(inspect.unwrap(value), FunctionType)
    return digest(outliner.function(inspect.unwrap(value)) if is_function else outliner.value(value))


def describe(value: Any) -> Any:
    """Returns a constexpr or an autotune key's value as JSON that is equal across processes.

    A tensor is described by its dtype alone.
    """
    if type(value).__name__ == "constexpr" or isinstance(value, Enum):
        return describe(value.value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple | list):
        return [describe(item) for item in value]
    if hasattr(value, "data_ptr"):
        return str(value.dtype)
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return describe(value.tolist())
    if is_triton_function(value):
        return f"{python_function(value).__name__}#{kernel_fingerprint(value)[:16]}"
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", str(value))


def definition_of(function: FunctionType) -> Definition | None:
    """Returns the function's syntax tree, or None where there is no source."""
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    found = _definitions(source).get((code.co_firstlineno, code.co_name), [])
    # Lambdas can share a line. The right one is the innermost of those that span most of this code's instructions.
    return max(found, key=lambda node: (_instructions_within(code, node), node.col_offset), default=None)


def closure_values(function: FunctionType) -> dict[str, Any]:
    """Returns the variables that the function takes from enclosing functions, by name."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


def visible_names(function: FunctionType) -> dict[str, Any]:
    return function.__globals__ | closure_values(function)


def is_installed(file: str | None) -> bool:
    """Tells whether a module's file belongs to Python or to an installed package. A built-in module has None."""
    if file is None or "site-packages" in file or "dist-packages" in file:
        return True
    return file.startswith((sysconfig.get_path("stdlib"), "<frozen"))


@cache
def _definitions(source: str) -> dict[tuple[int, str], list[Definition]]:
    """Returns the functions and lambdas of a source file, by first line and name, as code objects give them."""
    found: dict[tuple[int, str], list[Definition]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef):
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            found.setdefault((first_line, node.name), []).append(node)
        elif isinstance(node, ast.Lambda):
            found.setdefault((node.lineno, "<lambda>"), []).append(node)
    return found


def _instructions_within(code: CodeType, node: Definition) -> int:
    start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    return sum(start <= (line or 0, column or 0) < end for line, _, column, _ in code.co_positions())


class _Outliner:
    """Writes functions and values as JSON. Unlike `ast.dump`, the result is the same in every version of Python.

    With `host`, it also follows the user's plain Python functions, and a kernel's heuristics and hooks. `in_hook` is
    set while it outlines such a hook.
    """

    def __init__(self, host: bool, in_hook: bool = False) -> None:
        self._host, self._in_hook = host, in_hook
        self._seen: dict[Any, int] = {}

    def function(self, function: FunctionType) -> Any:
        """Outlines a function. One that was already outlined, as in recursion, is referred to by its number."""
        if function in self._seen:
            return ["again", self._seen[function]]
        self._seen[function] = len(self._seen)
        node = definition_of(function)
        if node is None:
            return [function.__code__.co_code.hex(), describe(function.__code__.co_consts)]
        scope = visible_names(function)
        for inner in ast.walk(node):  # parameters and locals hide the outer names
            if isinstance(inner, ast.arg):
                scope.pop(inner.arg, None)
            elif isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Store):
                scope.pop(inner.id, None)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        return [self._tree(node, scope), [self.value(default) for default in defaults]]

    def value(self, value: Any) -> Any:
        """Outlines a value that a function names."""
        if is_triton_function(value):
            return self._kernel(value)
        if self._host and isinstance(value, str) and value.startswith("/"):
            return "a path"  # often made from __file__, which differs from node to node
        if isinstance(value, tuple) or (isinstance(value, list) and not self._host):
            return [self.value(item) for item in value]
        if type(value).__name__ in ("constexpr", "dtype") or isinstance(value, bool | int | float | str | Enum | None):
            inner = getattr(value, "value", None)
            return self.value(inner) if is_triton_function(inner) else describe(value)
        if isinstance(value, partial):
            return self.value((value.func, value.args, tuple(value.keywords.items())))
        if callable(value):
            value = inspect.unwrap(value)
        if self._host and isinstance(value, FunctionType) and not is_installed(value.__code__.co_filename):
            return self.function(value)
        if isinstance(value, type) and not is_installed(getattr(sys.modules.get(value.__module__), "__file__", None)):
            members = (getattr(member, "__func__", member) for name, member in vars(value).items() if name[0] != "_")
            return [self.value(member) for member in (vars(value).get("__init__"), *members)]
        # Caches and counters change as a program runs, so only their type counts.
        return value.__name__ if isinstance(value, FunctionType | type) else type(value).__name__

    def _kernel(self, kernel: Any) -> Any:
        function = python_function(kernel)
        if function.__module__.startswith("triton."):
            return function.__name__
        if not self._host:
            return self.function(function)
        outline: list[Any] = [kernel_outline(function)]
        for layer in layers(kernel):
            outline += [[name, self.value(rule)] for name, rule in getattr(layer, "values", {}).items()]
            outline += getattr(layer, "reset_to_zero", [])
            if not self._in_hook:  # a hook may name its own kernel, which would recurse forever
                outline += _hook_fingerprints(layer)
        return outline

    def _tree(self, node: Any, scope: dict[str, Any]) -> Any:
        """Outlines a syntax node, replacing each name that `scope` resolves with its value."""
        if isinstance(node, list):
            return [self._tree(item, scope) for item in node if not _is_docstring(item)]
        if isinstance(node, ast.Constant):
            return repr(node.value)
        if not isinstance(node, ast.AST):
            return node
        if (value := _resolve(node, scope)) is not _UNRESOLVED and not isinstance(value, ModuleType):
            return {"=": self.value(value)}
        fields = {
            name: self._tree(field, scope)
            for name, field in ast.iter_fields(node)
            if field not in (None, []) and name not in ("ctx", "decorator_list")
        }
        return {type(node).__name__: fields}


def _hook_fingerprints(layer: Any) -> list[str]:
    """Returns the distinct fingerprints of a layer's pre-hooks, so a new config with a known hook changes nothing."""
    hooks = [config.pre_hook for config in getattr(layer, "configs", ())]
    hooks += [layer.pre_hook] if getattr(layer, "user_defined_pre_hook", False) else []
    distinct = {id(hook): hook for hook in hooks if hook is not None}
    return sorted({digest(_Outliner(host=True, in_hook=True).value(hook)) for hook in distinct.values()})


def _resolve(node: ast.AST, scope: dict[str, Any]) -> Any:
    """Returns the value of a name or of a module's attribute, or `_UNRESOLVED`."""
    if isinstance(node, ast.Name):
        return _UNRESOLVED if node.id.startswith("__") else scope.get(node.id, _UNRESOLVED)
    # Attributes of triton and torch are not resolved: the toolchain's versions cover them, and the interpreter
    # replaces them while it runs.
    if (
        isinstance(node, ast.Attribute)
        and isinstance(module := _resolve(node.value, scope), ModuleType)
        and module.__name__.partition(".")[0] not in ("triton", "torch")
    ):
        return vars(module).get(node.attr, _UNRESOLVED)
    return _UNRESOLVED


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
