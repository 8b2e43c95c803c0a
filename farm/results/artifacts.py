"""Makes Inductor's compiled caches by running the user's program once, for `farm pull-database --artifacts-from`.

They are code, so they are made here and never come from a database, whose records hold only data.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from farm.errors import FarmError, InputError
from farm.runtime.activation import SAVE_ARTIFACTS_VARIABLE
from farm.runtime.folder import PulledSection, write_folder
from farm.runtime.inductor.toolchain import TUNER_NAME
from farm.runtime.programs import require_program

_STANDARD_ERROR = 2


def parse_command(command: str | Sequence[str]) -> list[str]:
    """Splits the command as a shell would. Raises InputError if its program does not exist."""
    try:
        words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
    except ValueError as error:
        raise InputError(f"--artifacts-from: {error}") from None
    require_program(words or [""])
    return words


def compiled_artifacts(command: list[str], sections: Sequence[PulledSection]) -> dict[str, bytes]:
    """Runs the command on these winners, and returns the caches that it saved, by their paths in the pulled folder."""
    classes = {section.hardware.name for section in sections if section.tuner == TUNER_NAME}
    if not classes:
        raise FarmError("no artifacts can be made: the pull holds no Inductor winners")
    with tempfile.TemporaryDirectory(prefix="farm-artifacts-") as scratch:
        pulled, saved, cache = (Path(scratch) / name for name in ("pulled", "saved", "cache"))
        write_folder(pulled, sections)
        # An empty cache, so that nothing from an earlier program is shipped with this one.
        variables = {SAVE_ARTIFACTS_VARIABLE: str(saved), "TORCHINDUCTOR_CACHE_DIR": str(cache)}
        run = [sys.executable, "-m", "farm", "run", "--database", str(pulled), "--", *command]
        if status := subprocess.run(run, env=os.environ | variables, stdout=_STANDARD_ERROR).returncode:
            raise FarmError(f"no artifacts were made: {shlex.join(command)} exited with status {status}")
        files = {
            str(file.relative_to(saved)): file.read_bytes() for name in classes for file in (saved / name).glob("*/*")
        }
    if not files:
        raise FarmError(
            f"no artifacts were made: {shlex.join(command)} compiled nothing on {', '.join(sorted(classes))}"
        )
    return files
