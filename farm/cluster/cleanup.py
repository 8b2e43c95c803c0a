"""Cleans up after a private cluster even if its driver is killed, when Ray's agents would linger for minutes."""

import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_MARK = "FARM_PRIVATE_CLUSTER"


@contextmanager
def cleanup_process(folder: Path) -> Iterator[dict[str, str]]:
    """Starts a process that cleans up when the block ends, or when this process dies.

    It removes `folder`, and kills every process that has inherited the yielded variables. Neither need exist yet, so
    there is no moment at which they exist and nothing would remove them.
    """
    # It runs by its path, so that it need not import farm, and in its own process group, which a Ctrl-C does not reach.
    command = [sys.executable, "-P", __file__, str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0):
        yield {_MARK: str(folder), "SPT_NOENV": "1"}  # without the second, Ray's process titles overwrite the first


def _kill_marked(folder: str) -> bool:
    """Kills the cluster's processes, and says whether there were any."""
    found = False
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(_MARK) == folder:
                process.kill()
                found = True
    return found


def _clean_up_when_input_ends(folder: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # a batch system signals every process of a job
    sys.stdin.read()  # returns when the driver closes the pipe, or dies
    deadline = time.monotonic() + 10
    while _kill_marked(folder) and time.monotonic() < deadline:
        time.sleep(0.02)  # one of them may have been starting another
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _clean_up_when_input_ends(sys.argv[1])
