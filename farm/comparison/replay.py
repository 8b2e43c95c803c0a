"""Gives every run of a program the same standard input."""

import os
import select
import stat
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_STDIN, _CHUNK, _POLL_SECONDS = 0, 1 << 16, 0.1


class ReplayedInput:
    """Replays this process's standard input. A terminal counts as empty, since nobody sees the program's prompts.

    A pipe is read only as far as a run asks for more, so one that never ends holds nothing up.
    """

    def __init__(self) -> None:
        try:
            mode = os.fstat(_STDIN).st_mode
        except OSError:  # it is closed
            mode = 0
        self._offset = os.lseek(_STDIN, 0, os.SEEK_CUR) if stat.S_ISREG(mode) else None
        self._is_stream = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
        self._copy = tempfile.TemporaryFile(buffering=0) if self._is_stream else None  # noqa: SIM115
        self._has_ended = False

    @contextmanager
    def from_start(self) -> Iterator[int]:
        """Yields the `stdin` of one run."""
        if self._offset is not None:
            os.lseek(_STDIN, self._offset, os.SEEK_SET)
            yield _STDIN
        elif self._is_stream:
            (reading, writing), is_over = os.pipe(), threading.Event()
            feeder = threading.Thread(target=self._feed, args=(writing, is_over), daemon=True)
            feeder.start()
            try:
                yield reading
            finally:
                is_over.set()
                os.close(reading)
                feeder.join()
        else:
            yield subprocess.DEVNULL

    def _feed(self, pipe: int, is_over: threading.Event) -> None:
        """Writes to the pipe what earlier runs were given, and then whatever else comes."""
        assert self._copy
        os.set_blocking(pipe, False)
        position = 0
        with suppress(BrokenPipeError):
            while not is_over.is_set():
                if chunk := os.pread(self._copy.fileno(), _CHUNK, position):
                    if select.select([], [pipe], [], _POLL_SECONDS)[1]:
                        position += os.write(pipe, chunk)
                elif self._has_ended:
                    break
                elif select.select([_STDIN], [], [], _POLL_SECONDS)[0]:
                    self._has_ended = not self._copy.write(os.read(_STDIN, _CHUNK))
        os.close(pipe)
