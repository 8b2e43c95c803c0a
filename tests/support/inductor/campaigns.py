"""Tuning the tiny models, and running deployed.py on the result."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.commands import Farm

HERE = Path(__file__).parent


def user_with_models(folder, tracking_uri):
    """With one Inductor cache for all commands, since each new one probes the compiler for seconds."""
    user = Farm(folder, tracking_uri)
    user.environment["TORCHINDUCTOR_CACHE_DIR"] = str(user.folder / "inductor")
    shutil.copy(HERE / "tiny_models.py", user.folder)
    return user


def program(*steps):
    return [sys.executable, str(HERE / "deployed.py"), json.dumps(steps)]


def deploy(user, **steps):
    """What each step found, by its name."""
    done = subprocess.run(program(*steps.values()), cwd=user.folder, env=user.environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return dict(zip(steps, json.loads(done.stdout), strict=True))
