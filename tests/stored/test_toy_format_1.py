"""Checks that the toy tuner's database, file of records and pulled folder still open, in every format there has been.

A new format gets a new folder, toy_format_N, with the same winner.
"""

import shutil
from pathlib import Path

import pytest

from farm.database.store import open_store
from farm.records.types import FORMAT_VERSION
from farm.runtime.folder import FOLDER_FORMAT, PulledFolder
from tests.support.records import CPU, final

HERE = Path(__file__).parent


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", ["farm.db", "records.jsonl"])
def test_every_stored_format_still_gives_its_winner(command, tmp_path, version, name):
    source = shutil.copy(HERE / f"toy_format_{version}" / name, tmp_path)
    assert command("pull-database", "--from", source, "--hardware", CPU, "--out", tmp_path / "pulled").status == 0
    assert PulledFolder(tmp_path / "pulled").sections() == PulledFolder(HERE / "toy_format_1" / "pulled").sections()


@pytest.mark.parametrize("version", range(1, FOLDER_FORMAT + 1))
def test_every_folder_format_still_opens(version):
    ((winner,),) = (section.winners for section in PulledFolder(HERE / f"toy_format_{version}" / "pulled").sections())
    assert (winner.candidate, winner.microseconds, winner.baseline) == ({"BLOCK": 2}, 6.0, ("torch", 100.0))


def test_a_stored_database_takes_new_records(tmp_path):
    store = open_store(shutil.copy(HERE / "toy_format_1" / "farm.db", tmp_path), create=True)
    store.add([final({9: 5.0})])
    assert [each.best["candidate"] for each in store.winners()] == [{"BLOCK": 9}]
