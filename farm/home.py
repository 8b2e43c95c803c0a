"""Where state lives unless the user names a server."""

import os
from pathlib import Path


def farm_home() -> Path:
    if chosen := os.environ.get("FARM_HOME"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "farm"
