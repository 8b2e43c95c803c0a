"""Captures, tunes, pulls and runs other people's Triton kernels, unchanged, and compares with stock autotuning.

    pip download --no-deps -d wheels fla-core==0.6.2 liger-kernel==0.8.7 torchao==0.18.0
    python benchmarks/third_party_kernels.py --wheels wheels

First calls start from an empty compile cache. Kernel times are the median of Triton's own `do_bench`, one program
at a time; stock autotuning chooses again just before, so that it too has had the GPU to itself.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import yaml

FARM = (sys.executable, "-m", "farm")
PROGRAMS = ("liger_dyt", "torchao_int8_matmul", "fla_rms_norm", "fla_l2_norm", "fla_chunk_output", "fla_cumsum")
PROGRAM = (sys.executable, str(Path(__file__).resolve().with_name("third_party_programs.py")))
SCRATCH_BUFFERS = {"_dyt_bwd_kernel": {"DA": "sum"}}  # partial sums, in slots that depend on the config


class Benchmark:
    """Runs every program under stock autotuning and under the farm, with its files in `folder`."""

    def __init__(self, folder, options):
        self.folder, self.options, self.began = folder, options, time.monotonic()
        for wheel in options.wheels.glob("*.whl") if options.wheels else ():
            zipfile.ZipFile(wheel).extractall(folder / "packages")
        (folder / "campaign").mkdir()
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(folder / "packages"), os.environ.get("PYTHONPATH")])),
            "FARM_DATABASE": f"sqlite:///{folder / 'farm.db'}",
            "FLA_CACHE_RESULTS": "0",
            "TORCHAO_FORCE_SKIP_LOADING_SO_FILES": "1",
            "TRITON_INTERPRET": str(int(options.interpreter)),
            "OMP_NUM_THREADS": "1",
        }

    def run(self):
        """Returns a row for each kernel, with its stock and its farm measurements."""
        names = self.options.programs
        stock = {name: self.start(f"stock-{name}", *PROGRAM, name, "stock") for name in names}
        captures = [
            self.start(f"capture-{n}", *FARM, "capture", "--out", f"{n}.yaml", "--", *PROGRAM, n) for n in names
        ]
        for capture in captures:
            capture.communicate()
        self.note("captured")
        before = self.measure(stock)
        self.note(f"measured stock autotuning: {before}")
        summary = self.tune()
        self.note(f"tuned: {summary}")
        classes = ("--hardware", "interpreter") if self.options.interpreter else ()
        self.start("pull", *FARM, "pull-database", "--out", "winners", *classes).communicate()
        served = (*FARM, "run", "--database", "winners", "--", *PROGRAM)
        after = self.measure({name: self.start(f"farm-{name}", *served, name, "farm") for name in before})
        self.note("measured the farm")
        return [
            {"program": n, "kernel": k, "stock": before[n][k], "farm": after[n][k]} for n in after for k in after[n]
        ]

    def start(self, label, *command):
        """Starts a command in the campaign's folder, with a compile cache of its own."""
        return subprocess.Popen(
            command,
            cwd=self.folder / "campaign",
            env=self.environment | {"TRITON_CACHE_DIR": str(self.folder / "caches" / label)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def measure(self, programs):
        """Waits until all programs have made their first call, then lets each time its kernels alone on the device."""
        ready = {name: program for name, program in programs.items() if "ready\n" in iter(program.stdout.readline, "")}
        outputs = {name: program.communicate("go\n")[0] for name, program in ready.items()}
        for name in (name for name, program in programs.items() if program.wait()):
            self.note(f"{name} FAILED")
        return {name: json.loads(text.splitlines()[-1]) for name, text in outputs.items() if not ready[name].returncode}

    def tune(self):
        """Merges the captured campaigns into one with `space: auto`, tunes it, and returns the summary."""
        entries = [
            entry | {"space": "auto", "compare": SCRATCH_BUFFERS.get(entry["name"], {})}
            for file in sorted((self.folder / "campaign").glob("*.yaml"))
            for entry in yaml.safe_load(file.read_text())["workloads"]
        ]
        hardware = "interpreter" if self.options.interpreter else "cuda"
        budget = {"trials": self.options.trials}
        campaign = {"hardware": hardware, "budget": budget, "workloads": entries}
        (self.folder / "campaign" / "third_party.yaml").write_text(yaml.safe_dump(campaign))
        return self.start("tune", *FARM, "tune", "third_party.yaml", "--json").communicate()[0].strip()

    def note(self, text):
        print(f"[{time.monotonic() - self.began:.0f} s] {text}", file=sys.stderr, flush=True)


def report(rows):
    """Prints the table and the totals. Returns whether at least five kernels of two packages were served correctly."""
    print(f"{'kernel':34}{'first call, s':>20}{'kernel, µs':>22}{'ratio':>7}{'error':>9}  the farm's config")
    for row in rows:
        stock, farm = row["stock"], row["farm"]
        origin = "MISS" if farm["benchmarked"] else "own" if farm["is_own"] else "widened"
        print(
            f"{row['kernel']:34}{stock['first_call']:11.2f} → {farm['first_call']:6.2f}"
            f"{stock['microseconds']:12.1f} → {farm['microseconds']:7.1f}"
            f"{farm['microseconds'] / stock['microseconds']:7.2f}{farm['error']:9.1e}  {origin} {farm['config']}"
        )
    served = [row for row in rows if not row["farm"]["benchmarked"] and row["farm"]["error"] < 1e-2]
    ratios = [row["farm"]["microseconds"] / row["stock"]["microseconds"] for row in served]
    totals = {
        "kernels": len(served),
        "packages": len({row["program"].partition("_")[0] for row in served}),
        "kernel_time_ratio": round(statistics.geometric_mean(ratios), 3) if ratios else None,
        **{
            f"{side}_first_calls": round(sum(row[side]["first_call"] for row in served), 2)
            for side in ("stock", "farm")
        },
    }
    print(json.dumps(totals))
    return totals["kernels"] >= 5 and totals["packages"] >= 2


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--wheels", type=Path, help="a folder of wheels to use in place of installed packages")
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    parser.add_argument("--trials", type=int, default=48, help="for each kernel, its own configs included")
    parser.add_argument("--interpreter", action="store_true", help="run on small shapes, without a GPU")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if report(Benchmark(Path(folder), options).run()) else 1)


if __name__ == "__main__":
    main()
