"""Replays the config search over recorded timings (format: data/README.md) and reports its regret.

    python benchmarks/search_replay.py benchmarks/data/h100-matmul-landscape.csv.gz

Regret is the best time found over the shape's minimum, as a geometric mean over shapes and seeds. `cold_96` is after
96 evaluations with nothing known, `warm_32` after 32 with the file's other shapes known. A failed config costs an
evaluation. As on a worker with one device, a batch is proposed while the one before it is still being measured.
The last line of output is JSON.
"""

import argparse
import csv
import gzip
import json
import random
import time
from collections import deque
from pathlib import Path
from statistics import geometric_mean, median

from farm.tuners.space import Group, Search, Space


def parse(text):
    """Converts a CSV cell to a number, a boolean or None where it spells one."""
    for convert in (int, float):
        try:
            return convert(text)
        except ValueError:
            pass
    return {"true": True, "false": False, "none": None, "": None}.get(text.lower(), text)


def read_timings(path, shape_columns):
    """Returns a group for each shape at which some config ran."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file, restval="")
        columns = reader.fieldnames or []
        if "microseconds" not in columns or "status" not in columns[shape_columns + 1 :]:
            raise ValueError(f"expected {shape_columns} shape columns, the knobs, then status and microseconds")
        names, knobs = columns[:shape_columns], columns[shape_columns : columns.index("status")]
        shapes = {}
        for row in reader:
            microseconds = float(row["microseconds"]) if row["status"] == "ok" else None
            config = {knob: parse(row[knob]) for knob in knobs}
            shapes.setdefault(tuple(parse(row[name]) for name in names), []).append((config, microseconds))
    groups = [Group(dict(zip(names, shape, strict=True)), rows) for shape, rows in shapes.items()]
    if groups := [group for group in groups if any(microseconds for _, microseconds in group.observations)]:
        return groups
    raise ValueError("no row has the status ok")


def regret(group, found):
    """Returns the best of the times `found` over the shape's best. If all failed, the shape's slowest counts."""
    times = [microseconds for _, microseconds in group.observations if microseconds]
    return min(filter(None, found), default=max(times)) / min(times)


def replay(group, related, evaluations, seed, *, batch, in_flight, costs):
    """Runs one search and returns its regret. Appends the CPU seconds of each proposal to `costs`."""
    times = {frozenset(config.items()): microseconds for config, microseconds in group.observations}
    space = Space(configs=[config for config, _ in group.observations])
    search = Search(space, budget=evaluations, context=group.context, related=related, seed=seed)
    running, found, left = deque(), [], min(evaluations, len(times))
    while left or running:
        if left and len(running) < in_flight:
            start = time.process_time()
            running.append(search.propose(min(batch, left)))
            costs.append(time.process_time() - start)
            left -= min(batch, left)
            continue
        for config in running.popleft():
            found.append(times[frozenset(config.items())])
            search.observe(config, found[-1])
    return regret(group, found)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="recorded timings, .csv or .csv.gz")
    parser.add_argument("--shape-columns", type=int, default=3, help="leading columns that are the shape (3)")
    parser.add_argument("--seeds", type=int, default=5, help="searches per shape (5)")
    parser.add_argument("--batch", type=int, default=8, help="configs per proposal (8)")
    parser.add_argument("--in-flight", type=int, default=2, help="batches proposed before one is observed (2)")
    arguments = parser.parse_args()
    if min(arguments.seeds, arguments.batch, arguments.in_flight) < 1:
        parser.error("--seeds, --batch and --in-flight must be at least 1")
    try:
        groups = read_timings(arguments.file, arguments.shape_columns)
    except (OSError, ValueError) as error:
        parser.error(f"{arguments.file}: {error}")

    result = {}
    for name, evaluations, warm in (("cold_96", 96, False), ("warm_32", 32, True)):
        regrets, random_regrets, costs = [], [], []
        options = {"batch": arguments.batch, "in_flight": arguments.in_flight, "costs": costs}
        for index, group in enumerate(groups):
            related = [other for other in groups if warm and other is not group]
            seeds = range(index * arguments.seeds, (index + 1) * arguments.seeds)
            here = [replay(group, related, evaluations, seed, **options) for seed in seeds]
            print(f"{name} {group.context}: {geometric_mean(here):.4f}, worst seed {max(here):.4f}", flush=True)
            regrets += here
            for seed in seeds:
                drawn = random.Random(seed).sample(group.observations, min(evaluations, len(group.observations)))
                random_regrets.append(regret(group, [microseconds for _, microseconds in drawn]))
        result[name] = round(geometric_mean(regrets), 4)
        print(
            f"{name}: {result[name]:.4f}; random search {geometric_mean(random_regrets):.4f}; "
            f"median CPU time of a proposal {median(costs) * 1e3:.0f} ms"
        )
    print(json.dumps(result))


if __name__ == "__main__":
    main()
