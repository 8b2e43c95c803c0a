"""Merge, pull and show on a database of synthetic records, at the given size and a tenth of it.

    python tests/benchmarks/growth_database.py [--records 1000000] [--postgres]

Each figure is a whole `farm` command, start-up included; a merge also makes an MLflow store and sends it every
record. The baseline is SQLite itself, copying the same JSON into a table with the same unique key.
Ends with one JSON line for each size.
"""

import argparse
import json
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from farm.database.queries import batched
from farm.database.store import open_store
from tests.support.records import GPU, final, revocation, trial, workload
from tests.support.servers import Postgres

RECORDS_PER_TASK = 200
TASKS_AT_ONCE = 50
TRITON = {"tuner": "triton", "hardware": GPU, "toolchain": {"triton": "3.6.0", "ptxas": "12.8"}}


def synthetic(names, chance):
    """Tasks advance side by side, as in a campaign. One trial in twenty is wrong; one task in ten has no final."""
    for group in batched(names, TASKS_AT_ONCE):
        for block in range(RECORDS_PER_TASK - 1):
            for name in group:
                microseconds = chance.uniform(10, 100) if block < 5 or chance.random() > 0.05 else None
                record = trial(block, microseconds, name, node=f"node-{chance.randrange(16)}", **TRITON)
                if block >= 5:
                    record["candidate"] |= {"BLOCK_N": 64, "BLOCK_K": 32, "num_warps": 4, "num_stages": 3}
                record["samples"] = [chance.uniform(10, 100) for _ in record["samples"] * 5]
                yield record
        for number, name in enumerate(group):
            times = {block: 10.0 + block for block in range(5)}
            yield final(times, name, **TRITON) if number % 10 else trial(RECORDS_PER_TASK, 50.0, name, **TRITON)


def fill(file, count):
    names = [f"kernel_{number}" for number in range(count // RECORDS_PER_TASK)]
    with closing(open_store(str(file), create=True)) as store:
        store.add([revocation(node="node-3")], [workload(name, tuner="triton") for name in names])
        for batch in batched(synthetic(names, random.Random(0)), 10_000):
            store.add(batch)
    return len(names)


def bare_copy(source, target):
    start = time.perf_counter()
    with closing(sqlite3.connect(source)) as reader, closing(sqlite3.connect(target)) as writer:
        writer.executescript("PRAGMA journal_mode=WAL; CREATE TABLE records (id TEXT UNIQUE, body TEXT)")
        for batch in batched(reader.execute("SELECT id, body FROM records"), 10_000):
            with writer:
                writer.executemany("INSERT INTO records VALUES (?, ?)", batch)
    target.unlink()
    return time.perf_counter() - start


def run(arguments, environment):
    """Its JSON output, and what it cost."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "farm", *map(str, arguments), "--json"]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log)
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        log.seek(0)
        messages = log.read()
        assert status == 0 and "not up to date" not in messages, messages
    cost = {"seconds": round(seconds, 2), "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 2)}
    return json.loads(output), cost | {"peak_mib": usage.ru_maxrss // 1024}


def measure(count, folder, database):
    source = folder / "source.db"
    with ProcessPoolExecutor(1) as other:  # a child's peak memory starts at its parent's, so this one stays small
        tasks = other.submit(fill, source, count).result()
        bare = other.submit(bare_copy, source, folder / "bare.db").result()
    environment = os.environ | {"FARM_HOME": str(folder), "FARM_DATABASE": database, "MLFLOW_TRACKING_URI": ""}
    merged, merge = run(["merge", source], environment)
    again, merge_again = run(["merge", source], environment)
    shown, show = run(["show"], environment)
    pulled, pull = run(
        ["pull-database", "--out", folder / "out", "--hardware", GPU, "--toolchain", "newest"], environment
    )
    assert (merged["added"], again["added"], len(shown)) == (count + 1, 0, tasks)
    assert pulled["sections"][0]["winners"] == sum(not row["provisional"] for row in shown) > 0
    return {
        "records": count,
        "tasks": tasks,
        "database": database.partition(":")[0],
        "source_mib": source.stat().st_size >> 20,
        "merge": merge | {"times_bare_sqlite": round(merge["seconds"] / bare, 1)},
        "merge_again": merge_again,
        "show": show,
        "pull": pull,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000, help="a multiple of 2000")
    parser.add_argument("--postgres", action="store_true", help="merge into a throw-away PostgreSQL server")
    options = parser.parse_args()
    for count in (options.records // 10, options.records):
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            database = (
                stack.enter_context(Postgres()).new_database() if options.postgres else f"sqlite:///{folder}/farm.db"
            )
            print(json.dumps(measure(count, folder, database)), flush=True)


if __name__ == "__main__":
    main()
