"""Saves a launch's grid so that another process can evaluate it, also for configs that the program never had.

The JSON is stored in captures and is part of check digests, so its keys must not change.
"""

import ast
import copy
import sys
from contextlib import suppress
from functools import partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from farm.canonical import Json
from farm.runtime.capture.arguments import LaunchEncoder, decode, meta_buffers
from farm.runtime.capture.session import UnreplayableError
from farm.runtime.triton.fingerprint import definition_of, describe, is_installed, visible_names
from farm.runtime.triton.launch import OPTIONS, Launch

_MAX_DEPTH = 8


def encode_grid(launch: Launch) -> Json:
    """Returns a fixed grid's sizes, or a grid function's source with the values that it reads.

    The rebuilt function must give the same sizes on the kernel's own configs. Failing that, only a table of those sizes
    is saved.
    """
    grid = launch.kwargs["grid"]
    if not callable(grid):
        return {"fixed": _sizes(grid)}
    table = []  # (meta, knobs, sizes) for each of the kernel's own configs
    for config in launch.own_configs:
        with suppress(Exception):  # such a config fails when it is launched
            meta = launch.meta(config)
            table.append((meta, {name: describe(meta[name]) for name in config.kwargs}, _sizes(grid(meta))))
    with suppress(Exception):
        grid_encoder = _GridEncoder()
        encoded = {"function": grid_encoder.encoder.encode(grid)}
        encoded["buffers"] = [end - start for start, end in grid_encoder.encoder.layout()]
        rebuilt = decode_grid(encoded)
        if table and all(_sizes(rebuilt(meta)) == sizes for meta, _, sizes in table):
            return encoded
    if not table:
        raise UnreplayableError("its grid function cannot be evaluated outside the launch")
    return {"table": [[knobs, sizes] for _, knobs, sizes in table]}


def decode_grid(encoded: Json) -> Any:
    """Returns the tuple or the function that `encode_grid` saved."""
    if "fixed" in encoded:
        return tuple(encoded["fixed"])
    if "table" in encoded:
        return partial(_look_up, encoded["table"])
    return _decode_value(encoded["function"], meta_buffers(encoded["buffers"]))


def _sizes(grid: Any) -> list[int]:
    return [int(size) for size in grid]


def _look_up(table: list[Any], meta: Json) -> tuple[int, ...]:
    for knobs, sizes in table:
        if all(describe(meta.get(name)) == value for name, value in knobs.items() if name not in OPTIONS):
            return tuple(sizes)
    raise UnreplayableError("this launch's grid was captured for the kernel's own block sizes only")


class _GridEncoder:
    """Encodes a grid function, and the functions and objects that it refers to."""

    def __init__(self) -> None:
        self.encoder = LaunchEncoder(self._other)
        self._attributes: set[str] = set()  # every attribute name that the functions so far mention
        self._depth = 0

    def _other(self, value: Any) -> Json:
        if self._depth == _MAX_DEPTH:
            raise UnreplayableError("the grid function reaches too far")
        self._depth += 1
        encoded = self._by_name(value) or self._by_value(value)
        self._depth -= 1
        return encoded

    def _by_name(self, value: Any) -> Json | None:
        """Encodes an installed module, or something that it exports, as an import. Returns None for anything else."""
        is_module = isinstance(value, ModuleType)
        module = value if is_module else sys.modules.get(getattr(value, "__module__", None) or "")
        if module is None or module.__name__ == "__main__":
            return None
        if not module.__name__.startswith("triton") and not is_installed(getattr(module, "__file__", None)):
            return None
        name = None if is_module else next((name for name, item in vars(module).items() if item is value), None)
        return {"module": module.__name__, "attribute": name} if is_module or name else None

    def _by_value(self, value: Any) -> Json:
        """Encodes a value's content. Of an arbitrary object, it keeps only the attributes that a function mentions."""
        encode = self.encoder.encode
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, partial):
            return {"partial": encode([value.func, [*value.args], value.keywords])}
        if hasattr(value, "__func__"):
            return {"partial": encode([value.__func__, [value.__self__], {}])}
        if isinstance(value, dict):
            return {"items": [[encode(key), encode(item)] for key, item in value.items()]}
        return {"object": {name: encode(getattr(value, name)) for name in [*self._attributes] if hasattr(value, name)}}

    def _function(self, function: FunctionType) -> Json:
        """Encodes a function as source that defines `grid`, with the outer names that it uses and its defaults."""
        node = copy.deepcopy(definition_of(function))
        if node is None:
            raise UnreplayableError("the grid function has no source")
        parameters = [inner for inner in ast.walk(node.args) if isinstance(inner, ast.arg)]
        for parameter in parameters:
            parameter.annotation = None
        node.args.defaults = []
        if isinstance(node, ast.FunctionDef):
            node.name, node.decorator_list, node.returns = "grid", [], None
        self._attributes |= {inner.attr for inner in ast.walk(node) if isinstance(inner, ast.Attribute)}
        used = {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)} - {p.arg for p in parameters}
        scope = visible_names(function)
        return {
            "source": ("grid = " if isinstance(node, ast.Lambda) else "") + ast.unparse(node),
            "names": {name: self.encoder.encode(scope[name]) for name in sorted(used & scope.keys())},
            "defaults": self.encoder.encode([*(function.__defaults__ or ())]),
        }


def _decode_value(value: Any, buffers: Any) -> Any:
    def other(encoded: Json) -> Any:
        if "partial" in encoded:
            function, args, kwargs = _decode_value(encoded["partial"], buffers)
            return partial(function, *args, **kwargs)
        if "items" in encoded:
            return dict(_decode_value(encoded["items"], buffers))
        if "object" in encoded:
            return SimpleNamespace(**{name: _decode_value(item, buffers) for name, item in encoded["object"].items()})
        scope = {name: _decode_value(item, buffers) for name, item in encoded["names"].items()}
        exec(encoded["source"], scope)
        scope["grid"].__defaults__ = tuple(_decode_value(encoded["defaults"], buffers))
        return scope["grid"]

    return decode(value, buffers, other)
