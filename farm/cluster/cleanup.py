"""Clears up after a private cluster, also if its driver is killed: Ray's agents would linger for minutes."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def janitor(folder: Path, processes: list[psutil.Process]) -> Iterator[None]:
    # Run by its path and in a group of its own, so that it needs neither this package nor to survive a Ctrl-C.
    command = [sys.executable, "-P", __file__, str(folder), *(str(process.pid) for process in processes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0):
        yield


def _clear_up_once_abandoned(folder: str, pids: list[str]) -> None:
    processes = []
    for pid in pids:
        with suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))  # it knows its start time, so a reused pid is safe
    sys.stdin.read()
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _clear_up_once_abandoned(sys.argv[1], sys.argv[2:])
