"""Loads a kernel from a program's main file without running the program."""

import ast
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import ModuleType

from farm.canonical import digest

_IMPORTS = (ast.Import, ast.ImportFrom)
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
_MUTATORS = {"add", "append", "extend", "insert", "pop", "remove", "sort", "update"}


@cache
def load_definitions(path: Path, names: tuple[str, ...], package: str) -> ModuleType:
    """Returns a new module in which only the top-level statements that `names` depend on have run."""
    statements = list(_top_level(ast.parse(path.read_bytes(), str(path)).body))
    module = ModuleType(f"{package}.".lstrip(".") + f"script_{digest([str(path), names])[:12]}")
    module.__file__, module.__package__ = str(path), package
    sys.modules[module.__name__] = module
    exec(compile(ast.Module(_needed(statements, set(names)), []), str(path), "exec"), vars(module))
    return module


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yields a module's statements, with those under `if __name__ == ...` in the place of that `if`."""
    for statement in body:
        if isinstance(statement, ast.If) and "__name__" in _reads(statement.test):
            yield from statement.body
        else:
            yield statement


def _needed(statements: list[ast.stmt], names: set[str]) -> list[ast.stmt]:
    """Returns the statements that define or change `names`, and in turn whatever those read."""
    bound = [_binds(statement) for statement in statements]
    imported = {name for s, own in zip(statements, bound, strict=True) if isinstance(s, _IMPORTS) for name in own}
    last = max((index for index, own in enumerate(bound) if own & names), default=-1)
    # What follows the last of `names` is the program itself. There, only a name's first definition counts.
    affected = [
        own | (_mutates(statement) - imported) if index <= last else own.difference(*bound[:index])
        for index, (statement, own) in enumerate(zip(statements, bound, strict=True))
    ]
    chosen: set[int] = set()
    wanted = names | {"*", "annotations"}  # star imports and `from __future__ import annotations` always run
    while more := {index for index, own in enumerate(affected) if own & wanted} - chosen:
        chosen |= more
        wanted = wanted.union(*(_reads(statements[index]) for index in more))
    return [statements[index] for index in sorted(chosen)]


def _binds(node: ast.AST) -> set[str]:
    """Returns the names that a statement assigns, defines or imports."""
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.alias):
        return {(node.asname or node.name).partition(".")[0]}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, ast.comprehension | ast.Lambda):
        return set()
    return set().union(*map(_binds, ast.iter_child_nodes(node)))


def _reads(node: ast.AST) -> set[str]:
    """Returns the outer names that a node reads."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    reads = set().union(*map(_reads, ast.iter_child_nodes(node)))
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        local = {inner.arg for inner in ast.walk(node.args) if isinstance(inner, ast.arg)}
        local = local.union(*map(_binds, node.body if isinstance(node.body, list) else []))
        return (reads - local).union(_reads(node.args), *map(_reads, getattr(node, "decorator_list", [])))
    return reads.difference(*(_binds(loop.target) for loop in getattr(node, "generators", [])))


def _mutates(node: ast.AST) -> set[str]:
    """Returns the names whose objects a statement may change in place, as `configs.append(...)` does."""
    if isinstance(node, _DEFINITIONS):
        return set()
    is_store = isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store)
    if is_store or (isinstance(node, ast.Attribute) and node.attr in _MUTATORS):
        return _reads(node.value)  # type: ignore[attr-defined]
    return set().union(*map(_mutates, ast.iter_child_nodes(node)))
