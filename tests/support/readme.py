"""Extracts the README's commands and code, for tests to run."""

import re
import shlex

from tests.support.clusters import REPOSITORY


def blocks(language):
    """Returns the text of each fenced code block in that language."""
    return re.findall(rf"^```{language}\n(.*?)^```", (REPOSITORY / "README.md").read_text(), re.MULTILINE | re.DOTALL)


def commands():
    """Returns every shell command, split into words."""
    return [shlex.split(line, comments=True) for block in blocks("sh") for line in block.splitlines()]


def command(start):
    """Returns the words of the only command that begins with `start`."""
    (found,) = (words for words in commands() if shlex.join(words).startswith(start))
    return found
