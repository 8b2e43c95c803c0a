"""Composes a campaign's YAML nodes with libyaml, which is many times faster than ruamel.yaml's parser.

libyaml reads YAML 1.1, so it is trusted only with the syntax that both versions read alike. Its nodes are
ruamel.yaml's, and get their tags and values from the same loader.
"""

import re
from functools import lru_cache
from typing import Any

import yaml
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from farm.campaign.yaml_loader import MAX_DEPTH, CampaignLoader

_READ_DIFFERENTLY = re.compile(
    r"""
    (?: ^ | [\r\n] ) %                              # a directive
    | [\x85\u2028\u2029\ufeff]                      # a line break or a byte order mark to only one of them
    | (?: ^ | [\s,:\[{] ) [&*] [\w-]+ [?:%@`]       # an anchor whose name they end at different characters
    | [|>] [-+0-9]{0,2} \#                          # a comment with no space before it
    """,
    re.VERBOSE,
)
_COMMENT = re.compile(r"(?:^| )#[^\r\n]*", re.MULTILINE)


def compose(loader: CampaignLoader, content: str | bytes) -> Node | None:
    """Returns a text's root node with the tags that `loader` gives, or None to leave it to ruamel.yaml's parser.

    That one also explains what is wrong with a text that is not valid.
    """
    try:
        text = content if isinstance(content, str) else content.decode("utf-8-sig")
        if _READ_DIFFERENTLY.search(text) or "\t" in _COMMENT.sub("", text):
            return None
        return _compose(loader, yaml.CSafeLoader(text))
    except (yaml.YAMLError, UnicodeError):
        return None


def _compose(loader: CampaignLoader, parser: Any) -> Node | None:
    resolve = lru_cache(maxsize=4096)(loader.resolve)
    anchors: dict[str, Node] = {}
    documents = SequenceNode(None, [])
    parents: list[Any] = [documents]
    while event := parser.get_event():
        if isinstance(event, yaml.CollectionEndEvent):
            if isinstance(ended := parents.pop(), MappingNode):
                ended.value = list(zip(ended.value[::2], ended.value[1::2], strict=True))
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                return None
            parents[-1].value.append(anchors[event.anchor])
        elif isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent):
            loader.count_value(event.start_mark)
            if event.tag or len(parents) > MAX_DEPTH or _is_ambiguous(event, parents[-1]):
                return None
            node: Node
            if isinstance(event, yaml.ScalarEvent):
                tag = resolve(ScalarNode, event.value, event.implicit)
                node = ScalarNode(tag, event.value, event.start_mark, anchor=event.anchor)
                parents[-1].value.append(node)
            else:
                kind = MappingNode if isinstance(event, yaml.MappingStartEvent) else SequenceNode
                node = kind(
                    resolve(kind, None, True), [], event.start_mark, None, event.flow_style, anchor=event.anchor
                )
                parents[-1].value.append(node)
                parents.append(node)
            if event.anchor:
                anchors[event.anchor] = node
    return documents.value[0] if len(documents.value) == 1 else None


def _is_ambiguous(event: Any, parent: Any) -> bool:
    """Says whether this is unquoted text inside brackets that one of the versions could split at a colon or a `?`."""
    if not parent.flow_style or not isinstance(event, yaml.ScalarEvent) or event.style:
        return False
    return not event.value or "?" in event.value or ":" in (event.value[0], event.value[-1])
