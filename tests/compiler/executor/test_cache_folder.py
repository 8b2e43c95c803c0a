"""Tests the folder of the cache of compiled code against full disks, kills, damage and other processes."""

import multiprocessing
import os
import resource
import shutil
import signal
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from farm.canonical import digest
from farm.compiler.executor.cache_folder import CacheFolder, cache_folder
from farm.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*fork")
A, B, C, D = map(digest, "abcd")
NOBODY = 65534


@pytest.fixture
def folder(tmp_path):
    return CacheFolder(tmp_path / "caches" / "farm", 2**20)


def in_processes(*functions):
    processes = [multiprocessing.get_context("fork").Process(target=function) for function in functions]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_it_is_made_private_at_the_first_put_and_may_be_deleted_at_any_time(folder):
    assert folder.get(A) is None and not folder.path.exists()
    for data in (b"first", b"second"):
        folder.put(A, data)
        assert folder.get(A) == data and stat.S_IMODE(folder.path.stat().st_mode) == 0o700
        shutil.rmtree(folder.path)
        assert folder.get(A) is None


@pytest.mark.parametrize("damage", ["emptied", "cut", "changed", "another key's", "writable by others"])
def test_a_damaged_file_is_a_miss_until_it_is_replaced(folder, damage):
    folder.put(A, b"code" * 20), folder.put(B, b"else")
    file, other = folder.path / f"{A}.entry", folder.path / f"{B}.entry"
    whole = file.read_bytes()
    contents = {"emptied": b"", "cut": whole[:-1], "changed": whole[:-1] + b"!", "another key's": other.read_bytes()}
    file.write_bytes(contents[damage]) if damage in contents else file.chmod(0o666)
    assert folder.get(A) is None
    folder.put(A, b"again")
    assert folder.get(A) == b"again"


@pytest.mark.parametrize("fault", ["group", "world", "owner"])
def test_a_folder_that_others_can_write_is_not_used(folder, fault):
    folder.put(A, b"code")
    if fault == "owner" and os.geteuid():
        pytest.skip("only root can give a folder away")
    os.chown(folder.path, NOBODY, -1) if fault == "owner" else folder.path.chmod(0o770 if fault == "group" else 0o1707)
    with pytest.warns(RuntimeWarning, match="another user owns it or can write to it") as caught:
        assert folder.get(A) is None
        folder.put(B, b"more")
    assert len(caught) == 1 and len(list(folder.path.iterdir())) == 1


def test_a_read_only_folder_is_read_in_silence():
    with tempfile.TemporaryDirectory() as name:  # which, unlike pytest's, another user can reach
        folder = CacheFolder(Path(name), 2**20)
        folder.put(A, b"code")
        folder.path.chmod(0o555)

        def serve():
            if os.geteuid() == 0:
                os.setuid(NOBODY)
            folder.put(B, b"more")
            assert (folder.get(A), folder.get(B), folder.is_writable()) == (b"code", None, False)

        assert in_processes(serve) == [0]


def test_a_folder_that_cannot_be_made_is_reported_once(tmp_path):
    (tmp_path / "file").touch()
    folder = CacheFolder(tmp_path / "file" / "farm", 2**20)
    with pytest.warns(RuntimeWarning, match="cannot be used") as caught:
        folder.put(A, b"code"), folder.put(B, b"code")
    assert len(caught) == 1 and folder.get(A) is None


def test_a_write_that_finds_no_room_leaves_the_old_entry_and_no_file(folder):
    folder.put(A, b"old")
    with pytest.warns(RuntimeWarning, match="cannot be written"), files_of_at_most(1000):
        folder.put(A, bytes(20_000))
    assert folder.get(A) == b"old" and len(list(folder.path.iterdir())) == 1


def test_a_kill_in_the_middle_of_a_write_leaves_the_old_entry_and_a_file_that_is_removed_later(folder):
    def write():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        with files_of_at_most(1000):
            folder.put(A, bytes(20_000))

    folder.put(A, b"old")
    assert in_processes(write) == [-signal.SIGXFSZ]
    (partial,) = folder.path.glob("*.partial")
    CacheFolder(folder.path, 2**20).put(B, b"")
    assert folder.get(A) == b"old" and partial.exists()
    os.utime(partial, (0, 0))
    CacheFolder(folder.path, 2**20).put(B, b"")
    assert not partial.exists()


def test_the_least_recently_used_entries_go_first_and_the_users_files_never(tmp_path):
    folder = CacheFolder(tmp_path, 3 * 4096)
    (tmp_path / "notes.entry").write_bytes(bytes(50_000))
    os.utime(tmp_path / "notes.entry", (0, 0))
    for age, key in enumerate((A, B, C), 1):
        folder.put(key, b"code")
        os.utime(tmp_path / f"{key}.entry", (age, age))
    folder.get(A)
    folder.put(D, b"code")
    folder.put(B, bytes(3 * 4096))  # which could never fit
    assert {file.stem for file in tmp_path.iterdir()} == {A, C, D, "notes"}


def test_processes_that_write_and_trim_at_once_read_only_whole_entries(tmp_path):
    def work():
        folder, hits = CacheFolder(tmp_path, 2**16), 0
        for n in range(150):
            key = digest(n % 13)
            folder.put(key, key.encode() * 100)
            data = folder.get(key)
            assert data in (None, key.encode() * 100)
            hits += bool(data)
        assert hits

    assert in_processes(work, work, work) == [0, 0, 0]
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 2**16 + 2 * 8192


def test_the_environment_chooses_the_folder_and_its_size(tmp_path, monkeypatch):
    monkeypatch.delenv("FARM_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_folder().path == tmp_path / ".cache" / "farm"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder().path == tmp_path / "farm"
    monkeypatch.setenv("FARM_CACHE_DIR", "~/mine")
    assert cache_folder().path == tmp_path / "mine"
    for size, fits in {"1.5GiB": True, "8k": True, "8192": True, "8191": False}.items():
        monkeypatch.setenv("FARM_CACHE_SIZE", size)
        cache_folder().put(digest(size), bytes(5000))
        assert (cache_folder().get(digest(size)) is not None) == fits
    monkeypatch.setenv("FARM_CACHE_SIZE", "0")
    assert cache_folder().get(digest("8192")) is None and not cache_folder().is_writable()
    monkeypatch.setenv("FARM_CACHE_SIZE", "-1")
    with pytest.raises(InputError, match="FARM_CACHE_SIZE should be a size"):
        cache_folder()
