"""Provides fixtures that run `farm` in the test's own process, which saves its start-up time."""

import json
import sys
from dataclasses import dataclass

import pytest

from farm.database.store import open_store
from farm.tuners.registry import tuners
from tests.support.records import TOOLCHAIN


@dataclass
class CommandResult:
    """Holds a command's exit status and what it printed."""

    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class ExportingTuner:
    """Implements only the part of a tuner that merging and pulling use."""

    name = "toy"
    entries = ()
    formats = ("lines",)

    def is_model(self, workload):
        return "parts" in workload["definition"]

    def parts(self, candidate):
        return {}

    def toolchain(self, hardware):
        return TOOLCHAIN

    def export(self, winners, hardware, to):
        (to / "sources.json").write_text(json.dumps([workload["definition"]["source"] for workload, _, _ in winners]))
        return {"exported": len(winners)}

    def export_as(self, format, winners, hardware, toolchain, to):
        for workload, candidate, _ in winners:
            if workload["name"] == "dense":
                (to / "M=128,shape=[1,2].txt").write_text(str(candidate["BLOCK"]))

    def read_foreign(self, path):
        return None


@pytest.fixture
def own_home(tmp_path, monkeypatch):
    """Gives the test its own FARM_HOME, which does not exist yet."""
    monkeypatch.setenv("FARM_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def home_store(own_home):
    """Opens the database that commands use by default."""
    store = open_store(create=True)
    yield store
    store.close()


@pytest.fixture
def command(own_home, tracking_uri, monkeypatch, capsys):
    """Returns a function that runs a `farm` command, with its own home and with ExportingTuner as the toy tuner."""
    from farm.cli.main import main

    monkeypatch.setitem(tuners(), "toy", ExportingTuner())
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["farm", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main()
        return CommandResult(ending.value.code, *capsys.readouterr())

    return run
