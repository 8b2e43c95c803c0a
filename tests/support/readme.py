"""Extracts the commands and code of the README or another page, for tests to run."""

import re
import shlex

from tests.support.clusters import REPOSITORY


def blocks(language, page="README.md"):
    """Returns the text of each fenced code block in that language."""
    return re.findall(rf"^```{language}\n(.*?)^```", (REPOSITORY / page).read_text(), re.MULTILINE | re.DOTALL)


def commands(page="README.md"):
    """Returns every shell command, split into words."""
    return [shlex.split(line, comments=True) for block in blocks("sh", page) for line in block.splitlines()]


def command(start):
    """Returns the words of the only command that begins with `start`."""
    (found,) = (words for words in commands() if shlex.join(words).startswith(start))
    return found
