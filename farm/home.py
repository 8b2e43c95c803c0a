"""Locates the folder where farm keeps its state, unless the user names a server for it."""

import os
from pathlib import Path


def farm_home() -> Path:
    """Returns $FARM_HOME, or else "farm" in the user's data folder. It may not exist yet."""
    if chosen := os.environ.get("FARM_HOME"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "farm"
