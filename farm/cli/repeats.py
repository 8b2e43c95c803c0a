"""Says a cause once, however many tasks, entries or nodes it has struck."""

import re
from collections import defaultdict
from collections.abc import Iterable

_MAX_NAMED = 5
_SUBJECT_AND_CAUSE = re.compile(r"(.*? on (?:cpu|cuda|interpreter)\S*|.*?): (.*)", re.DOTALL)


def without_repeats(messages: Iterable[str]) -> list[str]:
    """Keeps the first of the messages that have one cause, and adds to it whom else that concerns."""
    groups = defaultdict(list)
    for message in dict.fromkeys(messages):
        groups[cause_of(message)].append(message)
    return [first + _others(rest) for first, *rest in groups.values()]


def cause_of(message: str) -> str:
    """Returns what follows a message's subject, without the counts of outcomes, which differ from task to task."""
    return re.sub(r"^no valid candidate \(.*?\)", "no valid candidate", _split(message)[1])


def _split(message: str) -> tuple[str, str]:
    found = _SUBJECT_AND_CAUSE.fullmatch(message)
    return (found[1], found[2]) if found else ("", message)


def _others(messages: list[str]) -> str:
    if not messages:
        return ""
    named = "; ".join(_split(message)[0] for message in messages[:_MAX_NAMED])
    more = len(messages) - _MAX_NAMED
    return f"\nFor the same cause: {named}{f'; and {more} more' if more > 0 else ''}"
