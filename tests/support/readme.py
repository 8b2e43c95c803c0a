"""The README's own commands and code, for tests to run."""

import re
import shlex

from tests.support.clusters import REPOSITORY


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", (REPOSITORY / "README.md").read_text(), re.MULTILINE | re.DOTALL)


def commands():
    return [shlex.split(line, comments=True) for block in blocks("sh") for line in block.splitlines()]


def command(start):
    """The words of the one that starts so."""
    (found,) = (words for words in commands() if shlex.join(words).startswith(start))
    return found
