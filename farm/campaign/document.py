"""Reads a campaign's YAML within limits on its size, and remembers the line of each value for error messages."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from farm.campaign import libyaml
from farm.campaign.yaml_loader import MAX_DEPTH, MAX_VALUES, CampaignLoader
from farm.errors import InputError

MAX_BYTES = 4 << 20
MAX_CHARACTERS = 16 << 20  # of its values, once aliases are expanded

Location = Sequence[str | int]  # the keys and list indices that lead from the top of a document to a value


@dataclass(frozen=True)
class Document:
    """Holds a campaign's values and, if they came from a file, the tree of YAML nodes that gives their lines."""

    name: str
    value: Any
    root: Node | None = None

    def place(self, location: Location) -> str:
        """Describes a location for an error message, as in `file:line: workloads[0].shapes`.

        Steps that the file does not have are left out, except for a last key, which may be the one that is missing.
        """
        node, path = self.root, ""
        line = self.root.start_mark.line if self.root else 0
        for position, step in enumerate(location):
            if found := _child(node, step):
                node, line = found
            elif self.root and (isinstance(step, int) or position < len(location) - 1):
                continue
            path += f"[{step}]" if isinstance(step, int) else f".{step}"
        where = f"{self.name}:{line + 1}" if self.root else self.name
        return f"{where}: {path.lstrip('.')}" if path else where


def read_document(path: Path) -> Document:
    """Reads a campaign file. Raises InputError, with the line and the cause, for bad YAML or a file over a limit."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: a campaign may have at most {MAX_BYTES >> 20} MiB")
    try:
        value, root = _load(data)
    except MaxDepthExceededError as error:
        raise InputError(f"{path}:{error.problem_mark.line + 1}: nested over {MAX_DEPTH} deep") from None
    except MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{path}{line}: {cause}{_likely_cause(error.problem_mark)}") from None
    except YAMLError as error:
        raise InputError(f"{path}: not UTF-8 or UTF-16 text: {str(error).splitlines()[0]}") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    if root is None:
        raise InputError(f"{path}: the file is empty; a campaign needs `workloads`")
    return Document(str(path), value, root)


def read_value(text: str) -> Any:
    """Reads one value as it would be read in a campaign. Raises ValueError if it is not valid there."""
    try:
        value, _ = _load(text)
    except YAMLError as error:
        raise ValueError(str(error)) from None
    return value


def _load(content: str | bytes) -> tuple[Any, Node | None]:
    """Returns a document's value and its root node. An empty document has neither."""
    loader = CampaignLoader(content)
    with _without_garbage_collection():
        root = libyaml.compose(CampaignLoader(""), content) or loader.get_single_node()
        if root is None:
            return None, None
        _TreeChecker(loader).check(root)
        return loader.construct_document(root), root


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pauses the search for cycles, which would take half the time of reading a large file."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _TreeChecker:
    """Refuses repeated keys and anchors, and aliases that loop or expand too far, before any value is built."""

    def __init__(self, loader: CampaignLoader) -> None:
        self._loader = loader
        self._sizes: dict[
            int, tuple[int, int]
        ] = {}  # by id, so that a node is checked once however many aliases it has
        self._anchors: dict[str, Node] = {}

    def check(self, node: Node, depth: int = 0) -> tuple[int, int]:
        """Returns how many values the node holds, itself included, and their characters, once aliases are expanded."""
        if id(node) in self._sizes:
            return self._sizes[id(node)]
        if depth > MAX_DEPTH:  # the loader has limited plain nesting, so only a loop gets here
            raise _error_at(node, "an alias refers to itself")
        if node.anchor and (first := self._anchors.setdefault(node.anchor, node)) is not node:
            raise _error_at(node, f"found duplicate anchor {node.anchor!r}, first on line {first.start_mark.line + 1}")
        if isinstance(node, ScalarNode):
            return 1, len(node.value)
        children = node.value
        if isinstance(node, MappingNode):
            _check_keys(node, self._loader)
            children = [child for pair in node.value for child in pair]
        sizes = [self.check(child, depth + 1) for child in children]
        values, characters = self._sizes[id(node)] = 1 + sum(n for n, _ in sizes), sum(n for _, n in sizes)
        if values > MAX_VALUES:
            raise _error_at(node, f"over {MAX_VALUES:,} values once aliases are expanded")
        if characters > MAX_CHARACTERS:
            raise _error_at(node, f"over {MAX_CHARACTERS >> 20} MiB of text once aliases are expanded")
        return values, characters


def _check_keys(mapping: MappingNode, loader: CampaignLoader) -> None:
    """Refuses two keys that are spelt alike, or that have one value, as 1 and 01 do."""
    lines: dict[Any, int] = {}
    for key, _ in mapping.value:
        if not isinstance(key, ScalarNode):
            raise _error_at(key, "a key cannot be a list or a mapping")
        spellings = [key.value] if key.value == "<<" else [key.value, loader.construct_object(key)]
        if line := next((lines[each] for each in spellings if each in lines), None):
            raise _error_at(key, f"{key.value!r} is repeated; keep this one or the one on line {line}")
        lines |= dict.fromkeys(spellings, key.start_mark.line + 1)


def _error_at(node: Node, problem: str) -> MarkedYAMLError:
    return MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _likely_cause(mark: Any) -> str:
    """Returns a hint if a syntax error is probably due to a code fence, a tab or a no-break space, and else "".

    The parser trips over these on their own line or the next, so only those two lines are searched.
    """
    lines = mark.buffer.splitlines()[: mark.line + 1] if mark and mark.buffer else []
    for number, text in list(enumerate(lines, 1))[-2:]:
        if text.startswith("```"):
            return f"; line {number} is a Markdown code fence: remove it"
        for character, name in (("\t", "a tab"), ("\N{NO-BREAK SPACE}", "a no-break space")):
            if character in text:
                return f"; line {number} has {name}, where YAML needs plain spaces"
    return ""


def _child(node: Node | None, step: str | int) -> tuple[Node, int] | None:
    """Returns the node at an index or at a key in any letter case, with its line counted from 0."""
    if isinstance(node, SequenceNode) and isinstance(step, int) and step < len(node.value):
        return node.value[step], node.value[step].start_mark.line
    if isinstance(node, MappingNode):
        for key, value in reversed(node.value):  # merged keys come first, and the mapping's own override them
            if str(key.value).lower() == str(step).lower():
                return value, key.start_mark.line
    return None
