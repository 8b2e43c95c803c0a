"""Kills, freezes and cuts off the parts of a farm and skews their clocks during one campaign, and audits what is left.

    python -m benchmarks.chaos [--seed 0] [--faults 200] [--real-trials 16]

It needs root, since the head, two nodes and the servers are each a host made of Linux namespaces. The seed fixes the
order of the faults. A record is acknowledged once the driver's recorder has returned from taking it; the driver then
notes it in a journal of its own, which the audit trusts instead of the database. Prints one JSON line, and exits 1
unless it says `"passed": true`.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import yaml

from benchmarks.faults.audit import audit_mlflow, audit_records
from benchmarks.faults.injection import TRIALS_PER_FAULT, Chaos, schedule
from benchmarks.faults.testbed import GATE, NODES, Testbed
from farm.database.store import open_store
from tests.deploy.hosts import why_not_permitted
from tests.support.clusters import wait_until

TOY_TASKS = 4
SPARE_TRIALS = 64  # so that the last fault, too, meets work under way


def workloads(faults, real_trials):
    """Returns the campaign's entries. The toy candidates take 30 ms, and a few are wrong or crash by themselves."""
    trials = (faults * TRIALS_PER_FAULT + SPARE_TRIALS) // TOY_TASKS
    own_faults = {trials // 4: "wrong", trials // 2: "segfault", trials - 2: "build_raise"}
    toy = {"count": trials + 10, "fastest": trials, "seconds": 0.03, "faults": own_faults, "gate": GATE}
    toy |= {"budget": {"trials": trials}, "timeouts": {"run": 600}}
    dense = {"op": "dense", "shapes": [{"m": 64, "n": 128, "k": 128}], "budget": {"trials": real_trials}}
    toys = [{"name": f"toy-{number}", "toy": f"toy-{number}", **toy} for number in range(TOY_TASKS)]
    return toys + [{"name": "dense", **dense}] * bool(real_trials)


def keep_logs(bed, folder):
    folder.mkdir(parents=True)
    for number, driver in enumerate(bed.drivers):
        shutil.copy(driver.log, folder / f"driver-{number}.log")


def run(options, folder, stack):
    started = time.monotonic()
    kinds = schedule(options.faults, random.Random(options.seed))
    entries = workloads(len(kinds), options.real_trials)
    budgets = {entry["name"]: entry["budget"]["trials"] for entry in entries}
    bed = Testbed(folder, stack)
    if options.logs:
        stack.callback(keep_logs, bed, options.logs)
    bed.hosts["head"].write({"chaos.yaml": yaml.safe_dump({"hardware": "cpu", "workloads": entries})})
    repairers = stack.enter_context(ThreadPoolExecutor(16))
    list(repairers.map(bed.start_node, NODES))

    chaos = Chaos(bed, repairers, options.seed)
    chaos.run(kinds)
    chaos.await_repairs()
    measured_again = None
    if bed.driver.poll() == 0:
        bed.start_driver()  # once more, with no faults: it has nothing to measure, and completes what MLflow missed
        if bed.driver.wait() == 0:
            output = bed.driver.log.read_text()
            measured_again = json.JSONDecoder().raw_decode(output, output.rindex("\n{") + 1)[0]["measured"]

    store = open_store(bed.database)
    records = list(store.records())
    result = {"seed": options.seed, "faults": chaos.made.total(), "made": chaos.made}
    result |= {"driver_stops": chaos.stops, "nodes_given_up_by_ray": chaos.nodes_given_up}
    result |= audit_records(records, bed.acknowledged(), budgets, store.winners())
    result |= audit_mlflow(bed.mlflow.uri, records)
    with suppress(AssertionError):
        wait_until(lambda: not bed.left_behind(), 90)
    result |= {"measured_again": measured_again, "left_behind": bed.left_behind()}
    wrong = ["lost", "doubled", "tasks_without_winner", "left_behind", *(key for key in result if "mlflow" in key)]
    is_clean = not any(map(result.get, wrong)) and all("the database" in stop for stop in chaos.stops)
    passed = is_clean and result["budget_met"] and measured_again == 0 and not kinds
    return result | {"seconds": round(time.monotonic() - started), "passed": passed}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=200, help="at least; the campaign grows with them")
    parser.add_argument("--real-trials", type=int, default=16, help="of a dense layer, tuned by MetaSchedule")
    parser.add_argument("--logs", type=Path, help="a new folder in which to keep the drivers' output")
    options = parser.parse_args()
    if why := why_not_permitted():
        parser.error(f"cannot make hosts: {why}")
    with ExitStack() as stack:
        result = run(options, Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)
    print(json.dumps(result))
    sys.exit(not result["passed"])


if __name__ == "__main__":
    main()
