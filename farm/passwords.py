"""Keeps passwords and tokens out of messages, records and file names."""

import re
import shlex

_MASK = "***"
_SCHEME = r"(?<![\w+.-])[a-z][\w+.-]{1,40}:/{1,3}"  # with one slash, it is a URL that was taken for a path
_PORT = r"\d+(?:[\s/:;,.?)'\"]|$)"
_QUOTED = r"'(?:\\.|[^'\\])*'|\"(?:\\.|[^\"\\])*\""
_SECRET_PARAMETER = r"(?!sslkey=|passfile=)[\w.-]*(?:pass|pwd|token|secret|key|sig|auth|credential|odbc_connect)[\w.-]*"

# In each pattern, the first group stays and the rest is the secret.
_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"({_SCHEME}[^\s/:]*:)(?:\S*|(?!{_PORT})[^\n@]*@\S*|(?!{_PORT})[^\n@]*)(?=@\S)",  # SCHEME://USER:PASSWORD@
        r"((?<![\w.:-])[\w.-]+:)[^\s/]\S*(?<!:)(?=@\w)",  # USER:PASSWORD@ with no scheme
        r"(\bhttps?:/{1,2})[^\s/:@]+(?=@)",  # a token in place of the user
        rf"([?&;]{_SECRET_PARAMETER}=)[^&\s]*",  # a query's parameter
        rf"((?:password|passwd|\bpwd|secret)\s*=\s*)(?:{_QUOTED}|(?:\\.|[^\s&])+(?:&(?![\w.-]+=)[^\s&]*)*)",  # libpq's
        rf"(--[\w-]*(?:password|token|secret|api-key)[ =])(?:{_QUOTED}|\S+)",  # a program's option
    )
]
_SPACED_PARAMETER = re.compile(rf"([?&;]{_SECRET_PARAMETER}=)[^&]*", re.IGNORECASE)
_USER_PASSWORD = re.compile(r"^((?:\S*?://)?[^\s/:]*:(?!/)).*(?=@)", re.DOTALL)
_SECRET_NAME = re.compile(
    r"(?:^|[-_.])(?:pass(?:word|wd)?|pwd|token|secret|(?:api|access|private|secret)?[-_]?key|auth|credentials?)$", re.I
)
_URL_OR_CONNECTION_STRING = re.compile(rf"^\s*{_SCHEME}|(?:^|\s)(?:dbname|password)\s*=", re.IGNORECASE)


def redact(text: str) -> str:
    """Returns the text with the secrets masked in each URL or connection string in it, even a malformed one."""
    for pattern in _SECRETS:
        text = pattern.sub(rf"\1{_MASK}", text)
    return text


def redact_url(url: str) -> str:
    """Returns one URL with its secrets masked. Unlike `redact`, it needs no scheme, and takes any space for its own."""
    return redact(_SPACED_PARAMETER.sub(rf"\1{_MASK}", _USER_PASSWORD.sub(rf"\1{_MASK}", url)))


def redact_command(command: list[str]) -> str:
    """Returns a command as a shell takes it, with the values of options and variables such as HF_TOKEN masked."""
    words = []
    for previous, word in zip(["", *command], command, strict=False):
        name, equals, _ = word.partition("=")
        if previous.startswith("-") and "=" not in previous and _SECRET_NAME.search(previous) and word[:1] != "-":
            words.append(_MASK)
        else:
            words.append(f"{name}={_MASK}" if equals and _SECRET_NAME.search(name) else redact(word))
    return shlex.join(words)


def is_address(text: str) -> bool:
    """Tells whether what was given as a path is a URL or a connection string, and so may hold a password."""
    return bool(_URL_OR_CONNECTION_STRING.search(text))
