"""Whether the user has asked for the libraries' own messages."""

import os

VERBOSE_VARIABLE = "FARM_VERBOSE"


def is_verbose() -> bool:
    return os.environ.get(VERBOSE_VARIABLE, "") not in ("", "0")
