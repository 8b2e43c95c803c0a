"""Times merge, pull and show on a database of synthetic records, at the given size and a tenth of it.

    python benchmarks/growth_database.py [--records 1000000] [--traces] [--postgres] [--random-ids] [--again]

Each figure is a whole `farm` command, start-up included; a merge also makes an MLflow store and sends it every
record. The baseline is SQLite itself, copying the same JSON into a table with the same unique key.
It prints one JSON line for each size.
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

sys.path.insert(0, str(Path(__file__).parents[1]))

from pydantic_core import to_json

from farm.canonical import digest
from farm.database.queries import batched
from farm.database.rows import RecordRow, record_row
from farm.database.store import open_store
from tests.support.records import GPU, final, revocation, trial, workload
from tests.support.servers import Postgres

RECORDS_PER_TASK = 200
TASKS_AT_ONCE = 50
TRITON = {"tuner": "triton", "hardware": GPU, "toolchain": {"triton": "3.6.0", "ptxas": "12.8"}}
TRACE = json.loads((Path(__file__).parent / "data" / "dense-trace.json").read_text())


def config(block, has_trace):
    """Returns a candidate. Blocks below 5 are the finalists, so they have the form that `final` gives them."""
    rest = {"trace": TRACE} if has_trace else {"BLOCK_K": 32, "BLOCK_N": 64, "num_stages": 3, "num_warps": 4}
    return {"BLOCK": block} | (rest if block >= 5 else {})


def synthetic_rows(names, options):
    """Yields the records of tasks that advance side by side, as in a campaign.

    One trial in twenty is wrong, and one task in ten has no final. Trials are made directly as rows, without
    validation, since making them would otherwise take longer than merging them.
    """
    chance = random.Random(0).random
    for group in batched(names, TASKS_AT_ONCE):
        templates = [record_row(trial(0, 1.0, name, **TRITON)) for name in group]
        records = [json.loads(template.body) for template in templates]
        for block in range(RECORDS_PER_TASK - 1):
            candidate = config(block, options.traces)
            key = digest(candidate)
            for template, record in zip(templates, records, strict=True):
                samples = [10 + 90 * chance() for _ in range(5)] if block < 5 or chance() > 0.05 else []
                outcome, microseconds = ("ok", min(samples)) if samples else ("wrong", None)
                now, node = time.time_ns(), f"node-{int(16 * chance())}"
                identity = f"{random.getrandbits(64) if options.random_ids else now:016x}{random.getrandbits(64):016x}"
                record.update(id=identity, time=now / 1e9, node=node, candidate=candidate)
                record.update(outcome=outcome, samples=samples, microseconds=microseconds)
                head = (identity, "trial", record["time"], to_json(record).decode(), template.task, template.label)
                yield RecordRow(*head, node, outcome, microseconds, key)
        for number, name in enumerate(group):
            times = {block: 10.0 + block for block in range(5)}
            last = final(times, name, **TRITON) if number % 10 else trial(RECORDS_PER_TASK, 50.0, name, **TRITON)
            yield record_row(last)


def fill(file, count, options):
    """Creates a database of `count` records and one revocation, and returns the number of its tasks."""
    names = [f"kernel_{number}" for number in range(count // RECORDS_PER_TASK)]
    with closing(open_store(str(file), create=True)) as store:
        store.add([revocation(node="node-3")], [workload(name, tuner="triton") for name in names])
        for batch in batched(synthetic_rows(names, options), 10_000):
            store.add_rows(batch, [], None, publish=False)
    return len(names)


def bare_copy(source, target):
    """Returns the seconds that SQLite alone takes to copy the records' JSON into a table with a unique id."""
    start = time.perf_counter()
    with closing(sqlite3.connect(source)) as reader, closing(sqlite3.connect(target)) as writer:
        writer.executescript("PRAGMA journal_mode=WAL; CREATE TABLE records (id TEXT UNIQUE, body TEXT)")
        for batch in batched(reader.execute("SELECT id, body FROM records"), 10_000):
            with writer:
                writer.executemany("INSERT INTO records VALUES (?, ?)", batch)
    target.unlink()
    return time.perf_counter() - start


def run(arguments, environment):
    """Runs a `farm` command. Returns its JSON output, its time and memory, and the seconds until it began to print."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "farm", *map(str, arguments), "--json"]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log)
        output, first_line_seconds = process.stdout.readline(), time.perf_counter() - start
        output += process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        log.seek(0)
        messages = log.read()
        assert status == 0 and "not up to date" not in messages, messages
    cost = {"seconds": round(seconds, 2), "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 2)}
    return json.loads(output), cost | {"peak_mib": usage.ru_maxrss // 1024}, first_line_seconds


def measure(count, folder, database, options):
    """Returns the figures for one size of database."""
    source = folder / "source.db"
    with ProcessPoolExecutor(1) as other:  # a child's peak memory starts at its parent's, so this one stays small
        tasks = other.submit(fill, source, count, options).result()
        bare = other.submit(bare_copy, source, folder / "bare.db").result()
    environment = os.environ | {"FARM_HOME": str(folder), "FARM_DATABASE": database, "MLFLOW_TRACKING_URI": ""}
    merged, merge, store_seconds = run(["merge", source], environment)
    shown, show, _ = run(["show"], environment)
    pulled, pull, _ = run(
        ["pull-database", "--out", folder / "out", "--hardware", GPU, "--toolchain", "newest"], environment
    )
    assert (merged["added"], merged["skipped"], len(shown)) == (count + 1, 0, tasks)
    assert pulled["sections"][0]["winners"] == sum(not row["provisional"] for row in shown) > 0
    result = {
        "records": count,
        "tasks": tasks,
        "candidates": "traces" if options.traces else "configs",
        "database": database.partition(":")[0],
        "ids": "random" if options.random_ids else "by time",
        "source_mib": source.stat().st_size >> 20,
        "merge": merge | {"mlflow_seconds": round(merge["seconds"] - store_seconds, 2)},
        "merge_times_bare_sqlite": round(merge["seconds"] / bare, 1),
        "show": show,
        "pull": pull,
    }
    if options.again:
        again, result["merge_again"], _ = run(["merge", source], environment)
        assert again == {"added": 0, "known": count + 1, "skipped": 0}
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000, help="a multiple of 2000")
    parser.add_argument("--traces", action="store_true", help="each candidate holds a real TVM trace of 5 KB")
    parser.add_argument("--postgres", action="store_true", help="merge into a throw-away PostgreSQL server")
    parser.add_argument("--random-ids", action="store_true", help="the worst case for the index; farm's sort by time")
    parser.add_argument("--again", action="store_true", help="also time a second merge, which adds nothing")
    options = parser.parse_args()
    for count in (options.records // 10, options.records):
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            database = (
                stack.enter_context(Postgres()).new_database() if options.postgres else f"sqlite:///{folder}/farm.db"
            )
            print(json.dumps(measure(count, folder, database, options)), flush=True)


if __name__ == "__main__":
    main()
