"""Follows docs/tutorial.md on this machine, and puts what `farm optimize` prints into it."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

TUTORIAL = Path(__file__).resolve().parents[1] / "docs" / "tutorial.md"
PROGRESS = re.compile(r"\[[\d:]+\] |.* on \S+: \d+(/\d+)? trials")


def main():
    text = TUTORIAL.read_text()
    program, command = (re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1] for language in ("python", "sh"))
    with tempfile.TemporaryDirectory(prefix="farm-tutorial-") as folder:
        Path(folder, "app.py").write_text(program)
        shared = ("FARM_DATABASE", "MLFLOW_TRACKING_URI", "RAY_ADDRESS")
        variables = {name: value for name, value in os.environ.items() if name not in shared}
        variables |= {"FARM_HOME": f"{folder}/home", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        done = subprocess.run(
            f"{command.strip()} 2>&1", shell=True, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True
        )
    lines = [line.rstrip() for line in done.stdout.replace(f"{folder}/", "").splitlines() if not PROGRESS.match(line)]
    print(output := "\n".join(lines))
    if done.returncode:
        sys.exit(done.returncode)
    TUTORIAL.write_text(re.sub(r"(?s)```text\n.*?```", lambda _: f"```text\n{output}\n```", TUTORIAL.read_text()))


if __name__ == "__main__":
    main()
