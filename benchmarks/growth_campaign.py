"""Measures the CPU seconds of planning, checking, starting and capturing a campaign, at 1,000 and 10,000 entries.

    python benchmarks/growth_campaign.py [--entries 10000] [--capture]

Each entry is one shape of an operator, and the database has a winner for each. The driver starts on a simulated node.
Times leave out Python's start and its imports. Ends with a JSON line for a tenth of the entries, and one for all.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from farm.campaign.plan import plan_campaign
from farm.canonical import digest
from farm.database.store import open_store
from farm.hardware.classes import parse_class
from farm.results.plan_status import describe_plan
from farm.results.verifying import verify
from farm.runtime.folder import PulledSection, PulledWinner, write_folder
from farm.tuners.registry import tuners
from tests.support.plugin.toy_tuner import TUNER
from tests.support.records import CPU, final, workload
from tests.support.simulated_node import cpu_node
from tests.support.simulation import Simulation

KERNEL = """
import torch, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": 1})], key=["n"])
@triton.jit
def touch(x, n, BLOCK: tl.constexpr):
    tl.store(x, 1)

def launch(n):
    touch[(1,)](torch.full((1,), n), n)
"""


class FirstTrialError(Exception):
    """Stops a campaign at its first trial."""


@contextmanager
def timed(figures, name):
    started = time.process_time()
    yield
    figures[name] = round(time.process_time() - started, 2)


def plan_and_verify(entries, folder, figures):
    shapes = [{"m": 1 + number % 100, "n": 1 + number // 100, "k": 64} for number in range(entries)]
    lines = (f"  - op: dense\n    dtype: float32\n    shapes: [{json.dumps(shape)}]\n" for shape in shapes)
    (campaign := folder / "campaign.yaml").write_text("workloads:\n" + "".join(lines))
    workloads = [workload("dense", key=digest(shape), shape=shape, tuner="metaschedule") for shape in shapes]
    finals = [
        final({1: 5.0}, "dense", shape=each["shape"], tuner="metaschedule") | {"workload": each["key"]}
        for each in workloads
    ]
    with closing(open_store(str(folder / "tuned.db"), create=True)) as store:
        store.add(finals, workloads)
    hardware = parse_class(CPU)
    winners = [PulledWinner(each, {}, 5.0) for each in workloads]
    write_folder(
        folder / "winners",
        [PulledSection(hardware, "metaschedule", tuners()["metaschedule"].toolchain(hardware), winners)],
    )
    with timed(figures, "read"):
        plan = plan_campaign(campaign)
    with timed(figures, "find_tuned"):
        assert all(row["tuned_on"] == [CPU] for row in describe_plan(plan, str(folder / "tuned.db")))
    with timed(figures, "verify"):
        assert all(each.status == "ok" for each in verify(folder / "winners", campaign, offline=True))


def start(entries, folder, figures):
    node = cpu_node("node", slots=8)

    def stop(_):
        if node.uses:
            raise FirstTrialError

    with closing(open_store(str(folder / "new.db"), create=True)) as store:
        simulation = Simulation(
            store, {"workloads": [{"toy": str(number), "count": 2} for number in range(entries)]}, [node]
        )
        with timed(figures, "to_first_trial"), suppress(FirstTrialError):
            simulation.run(stop)


def capture(entries, folder, figures):
    """Records launches of so many shapes under Triton's interpreter, in another process, whose start is left out."""
    (folder / "kernel.py").write_text(KERNEL)
    loop = f"kernel.launch(0); t = time.process_time(); [kernel.launch(n) for n in range(1, {entries})]"
    (folder / "program.py").write_text(f"import time, kernel; {loop}; print(time.process_time() - t)")
    command = [sys.executable, "-m", "farm", "capture", "--out", "captured.yaml", "--", sys.executable, "program.py"]
    output = subprocess.check_output(command, cwd=folder, env=os.environ | {"TRITON_INTERPRET": "1"})
    assert len(list((folder / "captured.capture" / "launches").iterdir())) == entries
    figures["capture"] = round(float(output), 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--entries", type=int, default=10_000)
    parser.add_argument("--capture", action="store_true", help="also capture as many shapes of a Triton kernel")
    options = parser.parse_args()
    tuners()["toy"] = TUNER
    for entries in (10, options.entries // 10, options.entries):  # the first only imports
        with tempfile.TemporaryDirectory(prefix="farm-growth-") as folder:
            os.environ["FARM_HOME"] = folder
            figures = {"entries": entries}
            for measure in (plan_and_verify, start, *[capture] * (options.capture and entries > 10)):
                measure(entries, Path(folder), figures)
        if entries > 10:
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
