"""Tells whether the user has asked to see the messages of the libraries that farm uses."""

import os

VERBOSE_VARIABLE = "FARM_VERBOSE"


def is_verbose() -> bool:
    return os.environ.get(VERBOSE_VARIABLE, "") not in ("", "0")
