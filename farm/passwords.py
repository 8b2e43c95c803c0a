"""Keeping passwords out of messages."""

import re

_USER_PASSWORD = re.compile(r":(?!//)\S*@")
_QUERY_SECRET = re.compile(r"(password|passwd|pwd|token|secret)=[^&\s]*", re.IGNORECASE)


def redact(text: str) -> str:
    """`text` without the passwords of any URLs in it, well formed or not."""
    return _QUERY_SECRET.sub(r"\1=***", _USER_PASSWORD.sub(":***@", text))


def shown(url: str) -> str:
    """One URL without its password, which may hold even spaces."""
    return redact(re.sub(r"(://[^/:@]*):.*@", r"\1:***@", url))
