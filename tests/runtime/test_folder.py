"""Tests reading, checking and replacing a pulled folder."""

import hashlib
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from farm.canonical import digest
from farm.errors import InputError
from farm.hardware.classes import parse_class
from farm.runtime.folder import PulledFolder, PulledSection, PulledWinner, write_folder
from tests.support.records import CPU, GPU, TOOLCHAIN, workload

WINNERS = f"{CPU}/toy/winners.json"


def section(block=1, hardware=CPU):
    winner = PulledWinner(workload(), {"BLOCK": block}, 5.0, ("torch", 9.0))
    return PulledSection(parse_class(hardware), "toy", TOOLCHAIN, [winner], {"intrinsics": ["x86"]})


@pytest.fixture
def path(tmp_path):
    return write_folder(tmp_path / "pulled", [section(1), section(2, GPU)]).path


def rewrite_manifest(path, **changes):
    """Changes the manifest's fields, and gives it a checksum that matches."""
    manifest = json.loads((path / "manifest.json").read_text()) | changes
    del manifest["checksum"]
    (path / "manifest.json").write_text(json.dumps(manifest | {"checksum": digest(manifest)}))


def test_each_class_gets_its_own_winners_and_a_miss_says_why(path):
    folder = PulledFolder(path)
    served = folder.winners("toy", parse_class(GPU), TOOLCHAIN)
    assert list(served.by_key.values()) == section(2).winners
    assert (served.why_empty, served.fields, served.path) == (None, {"intrinsics": ["x86"]}, path / GPU / "toy")
    misses = {
        "this process has compiler 2": folder.winners("toy", parse_class(CPU), {"compiler": "2"}),
        "this device is cpu-znver3-avx2-8t": folder.winners("toy", parse_class(CPU).with_threads(8), TOOLCHAIN),
        "no other winners": folder.winners("other", parse_class(CPU), TOOLCHAIN),
    }
    for why, miss in misses.items():
        assert not miss.by_key and why in miss.why_empty


@pytest.mark.parametrize(
    ("device", "is_served"),
    [("cpu-icelake_server-avx512-8t", True), ("cpu-old-base-4t", False), (GPU, False), ("interpreter", False)],
)
def test_an_accepted_class_is_served_only_where_its_code_runs(tmp_path, device, is_served):
    folder = write_folder(tmp_path / "pulled", [section()], accepted=[parse_class(CPU)])
    served = folder.winners("toy", parse_class(device), TOOLCHAIN)
    assert (bool(served.by_key), served.hardware.name) == (is_served, CPU if is_served else device)


def link_outside(path):
    (path / WINNERS).symlink_to(shutil.move(path / WINNERS, path.parent))


def list_outside(path):
    (path.parent / "secret").write_bytes(b"")
    rewrite_manifest(path, files={f"{CPU}/../../secret": hashlib.sha256(b"").hexdigest()})


def edit(file, old, new):
    file.write_text(file.read_text().replace(old, new))


DAMAGE = {
    "winners.json does not match": lambda path: edit(path / WINNERS, "5.0", "4.0"),
    "manifest.json does not match": lambda path: edit(path / "manifest.json", '"1.0"', '"2.0"'),
    "cannot read manifest.json": lambda path: edit(path / "manifest.json", "}", ""),
    "has no manifest.json": lambda path: (path / "manifest.json").unlink(),
    "winners.json is missing": lambda path: (path / WINNERS).unlink(),
    "extra.json is not listed": lambda path: (path / CPU / "toy" / "extra.json").touch(),
    "winners.json is not listed": lambda path: rewrite_manifest(path, files={}),
    "manifest.json is malformed": lambda path: rewrite_manifest(path, classes=7),
    "winners.json leads outside": link_outside,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_folder_is_refused_and_pulling_again_repairs_it(path, message):
    DAMAGE[message](path)
    with pytest.raises(InputError, match=message):
        PulledFolder(path)
    assert write_folder(path, [section(3)]).classes == [parse_class(CPU)]
    assert not (path / GPU).exists()


def test_a_manifest_cannot_name_a_file_outside(path):
    list_outside(path)
    with pytest.raises(InputError, match="secret leads outside"):
        PulledFolder(path)
    write_folder(path, [section()])
    assert (path.parent / "secret").exists()


def test_a_newer_format_is_neither_read_nor_replaced(path):
    rewrite_manifest(path, format_version=2)
    for attempt in (PulledFolder, lambda path: write_folder(path, [section()])):
        with pytest.raises(InputError, match=r"format version 2.*upgrade farm"):
            attempt(path)


def test_the_users_own_files_are_tolerated_and_outlive_a_pull(path):
    own = [path / name for name in ("README.md", "__init__.py", ".git/HEAD", f"{CPU}/toy/.DS_Store")]
    (path / ".git" / "refs").mkdir(parents=True)
    for file in own:
        file.write_text("mine")
    before = PulledFolder(path).digest
    assert write_folder(path, [section(2, GPU), section(1)]).digest == before
    assert all(file.read_text() == "mine" for file in own) and (path / ".git" / "refs").is_dir()
    assert [entry.name for entry in path.parent.iterdir()] == ["pulled"]


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_another_folder_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="refusing to replace"):
        write_folder(tmp_path, [section()])
    assert [entry.name for entry in tmp_path.iterdir()] == [name]


def test_readers_see_only_whole_folders_while_writers_race(tmp_path):
    path = write_folder(tmp_path / "pulled", [section(0), section(0, GPU)]).path
    with ThreadPoolExecutor(3) as threads:
        writes = [threads.submit(write_folder, path, [section(block), section(block, GPU)]) for block in range(30)]
        seen = set()
        while not writes[-1].done():
            seen.add(tuple(each.winners[0].candidate["BLOCK"] for each in PulledFolder(path).sections()))
    assert all(write.result() for write in writes)
    assert seen and all(cpu == gpu for cpu, gpu in seen)


def test_reading_needs_only_the_standard_library(path):
    script = f"from farm.runtime.folder import PulledFolder; print(len(PulledFolder({str(path)!r}).sections()))"
    assert subprocess.run([sys.executable, "-S", "-c", script], capture_output=True, text=True).stdout == "2\n"
