"""Changes values in a campaign's text, and leaves every other character as it is, comments included."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from farm.campaign.document import read_value
from farm.campaign.yaml_loader import CampaignLoader

REMOVED = object()  # in a wanted list, in the place of an item that should go

_COMMENT = re.compile(r"(^|\s)#")
_BLANK_OR_COMMENT = re.compile(r"[ \t]*(#.*)?\r?\n?")


def edit_text(text: str, wanted: Any, item_lines: Callable[[Any], list[str]]) -> str:
    """Returns the text changed to hold `wanted`. Raises ValueError if that cannot be done, as inside a shared anchor.

    A mapping in `wanted` has all the keys of the text's, and a list has the text's items in their places and then the
    new ones. An item that is `REMOVED` stays if it has a comment, or ends a list in brackets. `item_lines` renders a
    new item of a block list.
    """
    newline = "\r\n" if "\r\n" in text else "\n"
    text = re.sub(r"\r(?!\n)", newline, text)  # YAML also ends a line at a lone CR
    editor = _Editor(text if text.endswith("\n") else text + newline, newline, item_lines)
    present = read_value(editor.text)
    expected = editor.change(CampaignLoader(editor.text).get_single_node(), present, wanted)
    if read_value(edited := editor.result()) != expected:
        raise ValueError("the text cannot be changed in this place alone")
    return edited


class _Editor:
    """Collects replacements of spans of a YAML text, which it finds by the marks of the text's nodes."""

    def __init__(self, text: str, newline: str, item_lines: Callable[[Any], list[str]]) -> None:
        self.text, self._newline, self._item_lines = text, newline, item_lines
        self._replacements: list[tuple[int, int, str]] = []

    def result(self) -> str:
        parts, position = [], 0
        for start, end, new in sorted(self._replacements, key=lambda replacement: replacement[:2]):
            parts += [self.text[position:start], new]
            position = end
        return "".join([*parts, self.text[position:]])

    def change(self, node: Node, present: Any, wanted: Any) -> Any:
        """Changes a node from `present` to `wanted`, and returns the value that it then has."""
        if present == wanted:
            return present
        if isinstance(node, MappingNode) and isinstance(wanted, dict) and present and present.keys() <= wanted.keys():
            return self._change_mapping(node, present, wanted)
        if isinstance(node, SequenceNode) and isinstance(wanted, list) and 0 < len(present) <= len(wanted):
            return self._change_list(node, present, wanted)
        start, end = node.start_mark.index, node.end_mark.index
        if _COMMENT.search(self.text[start:end]):
            raise ValueError("a comment would be lost")
        self._replacements.append((start, end, json.dumps(wanted)))
        return wanted

    def _change_mapping(self, node: MappingNode, present: dict, wanted: dict) -> dict:
        pairs = {key.value: (key, value) for key, value in node.value}
        result = dict(wanted)
        for name in (name for name in wanted if name not in present or present[name] != wanted[name]):
            if name not in pairs:
                raise ValueError(f"{name} is missing, or is merged in from an anchor")
            key, value = pairs[name]
            if present[name] in (None, []) and isinstance(wanted[name], list) and not node.flow_style:
                self._fill_empty_list(key, value, wanted[name])
            else:
                result[name] = self.change(value, present[name], wanted[name])
        return result

    def _fill_empty_list(self, key: Node, value: Node, items: list) -> None:
        if isinstance(value, SequenceNode):
            self._replacements.append((key.end_mark.index, value.end_mark.index, ":"))
        self._insert_items(self.text.index("\n", key.end_mark.index) + 1, key.start_mark.column + 2, items)

    def _change_list(self, node: SequenceNode, present: list, wanted: list) -> list:
        result, added = [], wanted[len(present) :]
        for item, old, new in zip(node.value, present, wanted, strict=False):
            if new is not REMOVED:
                result.append(self.change(item, old, new))
            elif not self._remove(item, node):
                result.append(old)
        if node.flow_style:
            end = node.value[-1].end_mark.index
            self._replacements.append((end, end, "".join(f", {json.dumps(item)}" for item in added)))
        else:
            self._insert_items(self._end_of_lines(node), self._dash(node.value[0])[1], added)
        return result + added

    def _remove(self, item: Node, parent: SequenceNode) -> bool:
        """Removes an item unless a comment is in it, beside it or just above it. Returns whether it did."""
        if parent.flow_style:
            others = parent.value[parent.value.index(item) + 1 :]
            start, end = item.start_mark.index, others[0].start_mark.index if others else item.end_mark.index
            around = self.text[start : self.text.index("\n", end)]
            is_removable = bool(others) and not _COMMENT.search(around)
        else:
            start, end = self._dash(item)[0], self._end_of_lines(item)
            above = self.text[self._line_start(max(0, start - 1)) : start]
            is_removable = not (above.lstrip().startswith("#") or _COMMENT.search(self.text[start:end]))
        if is_removable:
            self._replacements.append((start, end, ""))
        return is_removable

    def _insert_items(self, position: int, indent: int, items: Iterable[Any]) -> None:
        lines = (f"{' ' * indent}{line}{self._newline}" for item in items for line in self._item_lines(item))
        self._replacements.append((position, position, "".join(lines)))

    def _dash(self, item: Node) -> tuple[int, int]:
        """Returns the start of the line on which an item of a block list has its dash, and the dash's column."""
        dash = self.text.rindex("-", 0, item.start_mark.index)
        return self._line_start(dash), dash - self._line_start(dash)

    def _end_of_lines(self, node: Node) -> int:
        """Returns where the line after a node begins. Indented comments that follow it count as its own."""
        if getattr(node, "flow_style", True):
            return self.text.index("\n", node.end_mark.index - 1) + 1
        end = self._line_start(node.end_mark.index)  # a block's end is marked where the next token is
        while _BLANK_OR_COMMENT.fullmatch(line := self.text[self._line_start(end - 1) : end]):
            if line.find("#") >= node.start_mark.column + isinstance(node, SequenceNode):
                break
            end -= len(line)
        return end

    def _line_start(self, index: int) -> int:
        return self.text.rfind("\n", 0, index) + 1
