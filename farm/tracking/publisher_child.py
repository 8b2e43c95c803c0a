"""The publisher's child. Its input is a line with the two URLs, then a line that asks it to finish."""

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
    from farm.tracking.writer import Mirror

_SHORTEST_PAUSE, _LONGEST_PAUSE = 3.0, 120.0
_ALLOCATIONS_PER_COLLECTION = 100_000  # collections would add a quarter to loading MLflow


def main() -> None:
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    database, uri = json.loads(sys.stdin.readline())
    finishing = threading.Event()
    threading.Thread(target=_listen, args=(finishing,), daemon=True).start()
    started = time.monotonic()
    pause = 0.1  # long enough to hear from a parent that wants a single round
    while not finishing.wait(pause):
        with suppress(Exception):  # the next round tries again, and the last one reports
            _drain(database, uri)
        # Every round leaves a file in each busy run, so a long campaign has fewer of them.
        pause = min(max(_SHORTEST_PAUSE, (time.monotonic() - started) / 10), _LONGEST_PAUSE)
    try:
        _drain(database, uri)
    except Exception as error:
        print(cause_of(error), flush=True)
        os._exit(1)
    os._exit(0)  # unloading MLflow takes time, and the parent is waiting


def _listen(finishing: threading.Event) -> None:
    for _ in sys.stdin:
        finishing.set()
    os._exit(1)  # the parent has died


def _drain(database: str, uri: str) -> None:
    store = _store(database)
    if Outbox(store).due():
        mirror = _mirror(store, uri)
        with store.database.outbox_turn():
            mirror.catch_up()


@cache
def _store(database: str) -> Store:
    return open_store(database)


@cache
def _mirror(store: Store, uri: str) -> "Mirror":
    from farm.tracking.writer import Mirror

    return Mirror(store, uri)


if __name__ == "__main__":
    main()
