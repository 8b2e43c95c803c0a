"""Tests reading, checking and replacing a pulled folder."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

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
    (path.parent / "secret").write_bytes(b"x")
    rewrite_manifest(path, files={f"{CPU}/../../secret": hashlib.sha256(b"x").hexdigest()})


def edit(file, old, new):
    file.write_text(file.read_text().replace(old, new))


DAMAGE = {
    "winners.json does not match": lambda path: edit(path / WINNERS, "5.0", "4.0"),
    "manifest.json does not match": lambda path: edit(path / "manifest.json", '"1.0"', '"2.0"'),
    "cannot read manifest.json": lambda path: edit(path / "manifest.json", "}", ""),
    "has no manifest.json": lambda path: (path / "manifest.json").unlink(),
    "winners.json is missing": lambda path: (path / WINNERS).unlink(),
    "winners.json is not listed": lambda path: rewrite_manifest(path, files={}),
    "manifest.json is malformed": lambda path: rewrite_manifest(path, classes=7),
    "winners.json leads outside": link_outside,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_folder_is_refused(path, message):
    DAMAGE[message](path)
    with pytest.raises(InputError, match=message):
        PulledFolder(path)


def contents(path):
    return {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.mark.parametrize("message", [each for each in DAMAGE if not each.endswith(("missing", "malformed"))])
def test_a_pull_replaces_nothing_that_may_have_been_edited(path, message):
    DAMAGE[message](path)
    before = contents(path)
    with pytest.raises(InputError, match="refusing to replace"):
        write_folder(path, [section(3)])
    assert contents(path) == before


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(b"")])
def test_a_pull_restores_a_missing_or_empty_file_and_deletes_its_obsolete_ones(path, damage):
    damage(path / WINNERS)
    assert write_folder(path, [section(3)]).classes == [parse_class(CPU)]
    assert sorted(entry.name for entry in path.iterdir()) == [CPU, "manifest.json"]


def test_an_edited_file_stays_once_no_pull_needs_its_name(path):
    edit(edited := path / GPU / "toy" / "winners.json", "5.0", "4.0")
    assert write_folder(path, [section(3)]).classes == [parse_class(CPU)]
    assert "4.0" in edited.read_text()


def test_a_new_file_does_not_replace_one_of_the_users(path):
    (path / CPU / "toy" / "extra.json").write_text("mine")
    with pytest.raises(InputError, match=r"refusing to replace .*extra\.json"):
        write_folder(path, [section(3)], files={f"{CPU}/toy/extra.json": b"farm's"})


def test_modes_owners_and_inodes_outlive_a_pull(path):
    (path / "private").mkdir(mode=0o700)
    (path / "private" / "token").write_text("secret")
    (path / CPU).chmod(0o750)
    (path / WINNERS).chmod(0o640)
    entries = [path, *path.rglob("*")]
    for entry in entries if os.geteuid() == 0 else ():
        os.chown(entry, 1234, 1234)

    def statuses():
        found = {entry: entry.stat() for entry in entries}
        rewritten = (path / WINNERS, path / "manifest.json")
        return [(each.st_mode, each.st_uid, each.st_gid, at in rewritten or each.st_ino) for at, each in found.items()]

    before = statuses()
    write_folder(path, [section(3), section(2, GPU)], files={f"{CPU}/new/file": b"new"})
    assert statuses() == before
    assert {entry.stat().st_uid for entry in path.rglob("*")} == {path.stat().st_uid}


PULL_BESIDE_MOUNTS = """
import sys
from tests.runtime.test_folder import section, write_folder
write_folder(sys.argv[1], [section(3)])
"""


def test_volumes_that_are_mounted_in_the_folder_outlive_a_pull(path, tmp_path):
    unshare = ["unshare", "--mount", "--map-root-user"]
    if subprocess.run([*unshare, "mount", "--bind", path, path], capture_output=True).returncode:
        pytest.skip("this user cannot mount")
    (tmp_path / "volume").mkdir()
    (tmp_path / "volume" / "precious").write_text("data")
    (path / "mounted").mkdir()
    mounts = [(path, path), (tmp_path / "volume", path / "mounted"), (path / CPU, path / CPU)]
    script = "".join(f"mount --bind {source} {target} && " for source, target in mounts) + '"$@"'
    subprocess.run([*unshare, "sh", "-c", script, "sh", sys.executable, "-c", PULL_BESIDE_MOUNTS, path], check=True)
    assert (tmp_path / "volume" / "precious").read_text() == "data"
    assert PulledFolder(path).sections() == [section(3)]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("steps", range(7))
def test_a_pull_that_dies_at_any_step_leaves_the_old_winners_or_the_new(path, monkeypatch, steps):
    old, new = [section(1), section(2, GPU)], [section(3), section(4, "interpreter")]
    left = iter(range(steps))

    def dying(function):
        def step(*arguments, **keywords):
            if next(left, None) is None:
                raise Killed
            return function(*arguments, **keywords)

        return step

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(Path, name, dying(getattr(Path, name)))
        with suppress(Killed):
            write_folder(path, new)
    assert PulledFolder(path).sections() == (new if steps else old)
    write_folder(path, [section(5)])
    assert sorted(contents(path)) == [WINNERS, "manifest.json"]


def test_a_manifest_cannot_name_a_file_outside(path):
    list_outside(path)
    with pytest.raises(InputError, match="secret leads outside"):
        PulledFolder(path)
    (path / WINNERS).unlink()
    write_folder(path, [section()])
    assert (path.parent / "secret").exists()


def test_a_newer_format_is_neither_read_nor_replaced(path):
    rewrite_manifest(path, format_version=2)
    for attempt in (PulledFolder, lambda path: write_folder(path, [section()])):
        with pytest.raises(InputError, match=r"format version 2.*upgrade farm"):
            attempt(path)


def test_the_users_own_files_are_tolerated_and_outlive_a_pull(path):
    own = [path / name for name in ("README.md", "__init__.py", ".git/HEAD", f"{CPU}/toy/my.json")]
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
