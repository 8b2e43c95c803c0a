"""Adapts ruamel.yaml's safe loader, which reads YAML 1.2, to campaign files.

A shape's values reach task keys, so a change in how any text is read would lose the winners of campaigns that use it.
"""

from typing import Any

from ruamel.yaml.docinfo import DocInfo
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.loader import SafeLoader

MAX_DEPTH = 32
MAX_VALUES = 500_000  # once aliases are expanded

_TAG = "tag:yaml.org,2002:"


class CampaignLoader(SafeLoader):
    """Reads one YAML document, from text or from UTF-8 or UTF-16 bytes, as plain dicts, lists and scalars."""

    max_depth = MAX_DEPTH
    processing_version = (1, 2)  # even under a `%YAML 1.1` directive, so that `on` stays text and 064 stays 64

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self.doc_infos = [DocInfo()]  # where the scanner notes a `%YAML` directive
        self.warn_double_anchors = False  # `read_document` refuses them
        self.values = 0  # composed so far

    def count_value(self, mark: Any) -> None:
        """Counts a value as it is composed, so that a file with too many is refused without reading the rest."""
        self.values += 1
        if self.values > MAX_VALUES:
            raise MarkedYAMLError(problem=f"over {MAX_VALUES:,} values", problem_mark=mark)

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.count_value(self.peek_event().start_mark)
        return super().compose_node(parent, index)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """Returns the tag of a node that has none. Dates and `=` are text, as in YAML 1.2's core schema."""
        tag = super().resolve(kind, value, implicit)
        return self.DEFAULT_SCALAR_TAG if tag.suffix.removeprefix(_TAG) in ("timestamp", "value") else tag

    def scan_plain(self) -> Any:
        """Scans unquoted text. A colon before a bracket or a comma ends a key, as in `{BLOCK:[16, 32]}`."""
        token = super().scan_plain()
        if self.flow_level and self.peek() in ",[]{}" and self.peek(-1) == ":" and token.value != ":":
            token.value = token.value[:-1].rstrip()
            self.pointer, self.index, self.column = self.pointer - 1, self.index - 1, self.column - 1
        return token

    def check_mapping_key(self, *_: Any) -> bool:
        """Accepts every key, since `read_document` refuses repeated ones with a clearer message."""
        return True

    def construct_scalar(self, node: Any) -> Any:
        """Joins each pair of escapes in which JSON, and so a capture, writes an emoji or a rare CJK character."""
        text = super().construct_scalar(node)
        return (
            text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
        )

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (LookupError, ValueError):  # from a value that does not fit its explicit tag, such as `!!bool maybe`
            problem = f"{node.value!r} is not a valid {node.tag.removeprefix(_TAG)}"
            raise MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None
