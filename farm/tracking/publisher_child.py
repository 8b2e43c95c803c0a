"""Runs as the child process of `Publisher`, and sends the outbox to MLflow in rounds.

The first line of its input holds the database's URL and MLflow's URI. A second line asks for one last round. If that
round fails, it prints the cause and exits with status 1.
"""

import gc
import json
import os
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from farm.database.outbox import Outbox
from farm.database.store import Store, open_store
from farm.tracking.uris import cause_of

if TYPE_CHECKING:
    from farm.tracking.writer import MlflowWriter

_SHORTEST_PAUSE, _LONGEST_PAUSE = 3.0, 120.0
_ALLOCATIONS_PER_COLLECTION = 100_000  # with the default, garbage collection slows MLflow's import by a quarter


def main() -> None:
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    database, uri = json.loads(sys.stdin.readline())
    finishing = threading.Event()
    threading.Thread(target=_watch_parent, args=(finishing,), daemon=True).start()
    started = time.monotonic()
    pause = 0.1  # long enough to hear from a parent that wants a single round
    while not finishing.wait(pause):
        with suppress(Exception):  # the next round tries again, and the last one reports
            _publish(database, uri)
        # Every round leaves a file in each busy run, so the pauses grow as a campaign goes on.
        pause = min(max(_SHORTEST_PAUSE, (time.monotonic() - started) / 10), _LONGEST_PAUSE)
    try:
        _publish(database, uri)
    except Exception as error:
        print(cause_of(error), flush=True)
        os._exit(1)
    os._exit(0)  # unloading MLflow takes time, and the parent is waiting


def _watch_parent(finishing: threading.Event) -> None:
    """Sets `finishing` when the parent asks, and ends this process when the parent's end of the pipe closes."""
    for _ in sys.stdin:
        finishing.set()
    os._exit(1)  # the parent has died


def _publish(database: str, uri: str) -> None:
    store = _store(database)
    if Outbox(store).pending_runs():
        writer = _writer(store, uri)
        with store.database.outbox_lock():
            writer.publish_pending()


@cache
def _store(database: str) -> Store:
    return open_store(database)


@cache
def _writer(store: Store, uri: str) -> "MlflowWriter":
    """Returns the writer. MLflow is slow to import, so it is imported only once there is something to send."""
    from farm.tracking.writer import MlflowWriter

    return MlflowWriter(store, uri)


if __name__ == "__main__":
    main()
