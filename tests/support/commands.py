"""Runs the `farm` command in a subprocess, as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

import yaml

from farm.database.store import open_store
from tests.support.clusters import with_toy_tuner


class Farm:
    """Stands for one user, with a folder and a database. `farm("show", "--json")` runs a command there."""

    def __init__(self, folder, tracking_uri):
        self.folder = Path(folder)
        self.database = f"sqlite:///{self.folder / 'farm.db'}"
        self.environment = with_toy_tuner(dict(os.environ)) | {
            "FARM_HOME": str(self.folder / "home"),
            "FARM_DATABASE": self.database,
            "MLFLOW_TRACKING_URI": tracking_uri,
        }

    def __call__(self, *arguments, status=0, **variables):
        """Runs a command to its end, with extra environment `variables`, and asserts its exit status."""
        process = self.start(*arguments, **variables)
        stdout, stderr = process.communicate()
        assert process.returncode == status, f"exit status {process.returncode}\n{stdout}\n{stderr}"
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def start(self, *arguments, **variables):
        """Starts a command in a process group of its own, and returns the process."""
        return subprocess.Popen(
            [sys.executable, "-m", "farm", *map(str, arguments)],
            cwd=self.folder,
            env=self.environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        )

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def campaign(self, *workloads, file="campaign.yaml", **settings):
        """Writes a campaign file in the user's folder, and returns its path."""
        (self.folder / file).write_text(yaml.safe_dump({**settings, "workloads": list(workloads)}, sort_keys=False))
        return self.folder / file

    def records(self, kind=None):
        if not (self.folder / "farm.db").exists():
            return []
        return [record for record in open_store(self.database, create=True).records() if kind in (None, record["kind"])]
