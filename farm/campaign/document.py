"""Reading a campaign's YAML, remembering the line of each value."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from farm.errors import InputError

MOST_BYTES = 4 << 20
MOST_DEPTH = 32
MOST_VALUES = 500_000  # once aliases are expanded

Location = Sequence[str | int]


class _Loader(yaml.SafeLoader):
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MOST_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nested over {MOST_DEPTH} deep", problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_decimal(self, node: Any) -> int:
        text = str(self.construct_scalar(node)).replace("_", "")
        return int(text, 10 if text.lstrip("+-").isdecimal() else 0)


# As in YAML 1.2: 1e-5 is a number and 064 is 64, while dates, 1:30 and yes, no, on and off are text.
_Loader.yaml_implicit_resolvers = {
    first: [
        (tag, re.compile(f"(?!.*:){pattern.pattern}", pattern.flags))
        for tag, pattern in resolvers
        if not tag.endswith((":timestamp", ":value"))
    ]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    if first not in tuple("yYoO")
} | {first: [("tag:yaml.org,2002:null", re.compile(r"^(?:null|Null|NULL)$"))] for first in "nN"}
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"^[-+]?0\d+$"), list("-+0"))
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)


@dataclass(frozen=True)
class Document:
    name: str
    value: Any
    root: yaml.Node | None = None

    def place(self, location: Location) -> str:
        """As `file:line: workloads[0].shapes`, leaving out steps that the file does not have."""
        node, line, steps = self.root, self.root.start_mark.line if self.root else 0, ""
        for position, step in enumerate(location):
            if found := _child(node, step):
                node, line = found
            elif self.root and (isinstance(step, int) or position < len(location) - 1):
                continue
            steps += f"[{step}]" if isinstance(step, int) else f".{step}"
        where = f"{self.name}:{line + 1}" if self.root else self.name
        return f"{where}: {steps.lstrip('.')}" if steps else where


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise InputError(f"{path}: a campaign may have at most {MOST_BYTES >> 20} MiB")
    try:
        loader = _Loader(data)
        root = loader.get_single_node()
        if root is None:
            raise InputError(f"{path}: the file is empty; a campaign needs `workloads`")
        _expanded_size(root, {}, depth=0)
        return Document(str(path), loader.construct_document(root), root)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{path}{line}: {cause}{_likely_cause(error.problem_mark)}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not UTF-8 or UTF-16 text: {str(error).splitlines()[0]}") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def _likely_cause(mark: Any) -> str:
    """YAML notices a false space only on its line or the next."""
    lines = mark.buffer.splitlines()[: mark.line + 1] if mark and mark.buffer else []
    for number, text in list(enumerate(lines, 1))[-2:]:
        if text.startswith("```"):
            return f"; line {number} is a Markdown code fence: remove it"
        for character, name in (("\t", "a tab"), ("\N{NO-BREAK SPACE}", "a no-break space")):
            if character in text:
                return f"; line {number} has {name}, where YAML needs plain spaces"
    return ""


def _expanded_size(node: yaml.Node, known: dict[int, int], depth: int) -> int:
    """Also refuses repeated keys, of which YAML would silently keep the last."""
    if id(node) in known:
        return known[id(node)]
    if depth > MOST_DEPTH:
        raise yaml.MarkedYAMLError(problem="an alias refers to itself", problem_mark=node.start_mark)
    children = node.value if isinstance(node, yaml.SequenceNode) else []
    if isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, value in node.value:
            if str(key.value) in lines and key.value != "<<":
                problem = f"{key.value!r} is repeated; keep this one or the one on line {lines[str(key.value)]}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            lines[str(key.value)] = key.start_mark.line + 1
            children += [key, value]
    size = known[id(node)] = 1 + sum(_expanded_size(child, known, depth + 1) for child in children)
    if size > MOST_VALUES:
        problem = f"over {MOST_VALUES:,} values once aliases are expanded"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
    return size


def _child(node: yaml.Node | None, step: str | int) -> tuple[yaml.Node, int] | None:
    if isinstance(node, yaml.SequenceNode) and isinstance(step, int) and step < len(node.value):
        return node.value[step], node.value[step].start_mark.line
    if isinstance(node, yaml.MappingNode):
        for key, value in reversed(node.value):
            if str(key.value).lower() == str(step).lower():
                return value, key.start_mark.line
    return None
