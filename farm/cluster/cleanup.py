"""Cleans up after a private cluster even if its driver is killed, when Ray's agents would linger for minutes."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def cleanup_process(folder: Path, processes: list[psutil.Process]) -> Iterator[None]:
    """Starts a process that kills `processes` and removes `folder` when the block ends, or when this process dies."""
    # It runs by its path, so that it need not import farm, and in its own process group, which a Ctrl-C does not reach.
    command = [sys.executable, "-P", __file__, str(folder), *(str(process.pid) for process in processes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0):
        yield


def _clean_up_when_input_ends(folder: str, pids: list[str]) -> None:
    processes = []
    for pid in pids:
        with suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))  # it knows its start time, so a reused pid is safe
    sys.stdin.read()  # returns when the driver closes the pipe, or dies
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _clean_up_when_input_ends(sys.argv[1], sys.argv[2:])
