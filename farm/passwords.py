"""Keeps passwords out of messages."""

import re

_USER_PASSWORD = re.compile(r":(?!//)\S*@")
_QUERY_SECRET = re.compile(r"(password|passwd|pwd|token|secret)=[^&\s]*", re.IGNORECASE)


def redact(text: str) -> str:
    """Returns the text with the password of each URL in it masked, even if the URL is malformed."""
    return _QUERY_SECRET.sub(r"\1=***", _USER_PASSWORD.sub(":***@", text))


def redact_url(url: str) -> str:
    """Returns one URL with its password masked. Unlike `redact`, it also masks a password that holds spaces."""
    return redact(re.sub(r"(://[^/:@]*):.*@", r"\1:***@", url))
