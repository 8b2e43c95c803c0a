"""Adapts ruamel.yaml's safe loader, which reads YAML 1.2, to campaign files.

A shape's values reach task keys, so a change in how any text is read would lose the winners of campaigns that use it.
"""

import re
from typing import Any

from ruamel.yaml.docinfo import DocInfo
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.loader import SafeLoader

MAX_DEPTH = 32

_TAG = "tag:yaml.org,2002:"
_NUMBERS_READ_AS_TEXT = re.compile(
    r"""
      [-+]?0o.*                                         # 0o17
    | [-+]\.[0-9].*                                     # -.5
    | [-+]?\.?_.*                                       # -_1, ._5
    | (?=.*_) [-+]?0[0-7_]*[89][0-9_]*                  # 0_9
    | (?=.*_) [-+]?[0-9_]+ (\.[0-9_]*e|e[-+]?) [0-9]+   # 1_0.5e3, 1_0e-3
    """,
    re.VERBOSE | re.IGNORECASE,
)


class CampaignLoader(SafeLoader):
    """Reads one YAML document, from text or from UTF-8 or UTF-16 bytes, as plain dicts, lists and scalars."""

    max_depth = MAX_DEPTH
    processing_version = (1, 2)  # even under a `%YAML 1.1` directive, so that `on` stays text and 064 stays 64
    forward = SafeLoader.forward_1_1  # Unicode's line separators end a line too

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self.doc_infos = [DocInfo()]  # where the scanner notes a `%YAML` directive
        self.warn_double_anchors = False  # `read_document` refuses them

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """Returns the tag of a node that has none. Dates, `=` and a few rare spellings of numbers are text."""
        tag = super().resolve(kind, value, implicit)
        name = tag.suffix.removeprefix(_TAG)
        if name in ("timestamp", "value") or (name in ("int", "float") and _NUMBERS_READ_AS_TEXT.fullmatch(value)):
            return self.DEFAULT_SCALAR_TAG
        return tag

    def scan_plain(self) -> Any:
        """Scans unquoted text. A colon before a bracket or a comma ends a key, as in `{BLOCK:[16, 32]}`."""
        token = super().scan_plain()
        return self._without_final_colon(token) if self.flow_level and self.peek() in ",[]{}" else token

    def scan_anchor(self, token_class: Any) -> Any:
        """Scans the name of an anchor or an alias. A colon after it ends a key, as in `*knob: 16`."""
        return self._without_final_colon(super().scan_anchor(token_class))

    def check_value(self) -> bool:
        """Says whether the colon ahead starts a value. Inside brackets it always does, as in `["m":4]`."""
        return bool(self.flow_level) or super().check_value()

    def flatten_mapping(self, node: Any) -> None:
        """Applies a mapping's `<<` key, or the last of several. A pair that is merged in twice counts only once."""
        for overridden in [pair for pair in node.value if pair[0].tag == f"{_TAG}merge"][:-1]:
            node.value.remove(overridden)
        super().flatten_mapping(node)
        node.value = list(dict.fromkeys(node.value))

    def check_mapping_key(self, *_: Any) -> bool:
        """Accepts every key, since `read_document` refuses repeated ones with a clearer message."""
        return True

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except LookupError:  # from a value that does not fit its explicit tag, such as `!!bool maybe`
            problem = f"{node.value!r} is not a valid {node.tag.removeprefix(_TAG)}"
            raise MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def _without_final_colon(self, token: Any) -> Any:
        """Puts back the colon that a token has just ended with, if any, so that it is scanned next."""
        if token.value.endswith(":") and token.value != ":" and self.peek(-1) == ":":
            token.value = token.value[:-1].rstrip()
            self.pointer, self.index, self.column = self.pointer - 1, self.index - 1, self.column - 1
        return token


CampaignLoader.add_constructor(f"{_TAG}omap", SafeLoader.construct_yaml_pairs)
