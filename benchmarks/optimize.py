"""Runs `farm optimize` on unchanged programs, and sets its verdict beside the programs' own timings.

    pip install transformers flash-linear-attention==0.6.2
    python benchmarks/optimize.py [PROGRAM ...] [--minutes N] [--folder DIR]

The independent timing runs each program in turns, stock and under `farm run`, with none of farm's timers in it. Each
way has its own compile caches, which are empty in its first run. With --folder, a second command resumes.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FARM = (sys.executable, "-m", "farm")
# The options of the program as farm is given it, and the stock ways to compare with. Those that farm's way should be
# level with use CUDA graphs exactly where it does.
PROGRAMS = {
    "flex_training": ([], {"default": [], "max-autotune": ["--mode", "max-autotune-no-cudagraphs"]}),
    "gla_training": ([], {"autotune": []}),
    "generation": (
        ["--mode", "reduce-overhead"],
        {"reduce-overhead": ["--mode", "reduce-overhead"], "max-autotune": ["--mode", "max-autotune"]},
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", nargs="*", metavar="PROGRAM", help=f"default: {', '.join(PROGRAMS)}")
    parser.add_argument("--minutes", default="2", help="of tuning, for each program")
    parser.add_argument("--rounds", default="4", help="of `farm optimize`'s comparison")
    parser.add_argument("--turns", type=int, default=3, help="of the independent timing")
    parser.add_argument("--folder", type=Path, help="where to keep the database, the winners and the results")
    arguments = parser.parse_args()
    if unknown := set(arguments.programs) - set(PROGRAMS):
        parser.error(f"no such program: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory(prefix="farm-benchmark-") as scratch:
        for name in arguments.programs or PROGRAMS:
            folder = (arguments.folder or Path(scratch)).absolute() / name
            folder.mkdir(parents=True, exist_ok=True)
            command = [sys.executable, str(Path(__file__).resolve().with_name("programs") / f"{name}.py")]
            options, stock = PROGRAMS[name]
            report(name, kept(folder / "optimize.json", optimize, [*command, *options], folder, arguments))
            ways = {way: [*command, "--profile", *more] for way, more in stock.items()}
            ways["farm"] = [*FARM, "run", "--database", str(folder / "winners"), "--", *command, "--profile", *options]
            compare(kept(folder / "independent.json", time_in_turns, ways, arguments.turns))


def kept(file, function, *arguments):
    """Returns the function's result, from the file if an earlier command has left it there."""
    if not file.exists():
        file.write_text(json.dumps(function(*arguments)))
    return json.loads(file.read_text())


def caches(folder):
    return {name: f"{folder}/{name}" for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "FARM_CACHE_DIR")}


def optimize(command, folder, arguments):
    """Returns the result of `farm optimize`, with the seconds from its start until the winners were pulled."""
    options = ["--out", str(folder / "winners"), "--minutes", arguments.minutes, "--rounds", arguments.rounds]
    shared = ("FARM_DATABASE", "MLFLOW_TRACKING_URI")
    variables = {name: value for name, value in os.environ.items() if name not in shared}
    variables |= {"FARM_HOME": str(folder / "home"), **caches(folder / "caches")}
    started = time.time()
    done = subprocess.run(
        [*FARM, "optimize", *options, "--json", "--", *command], env=variables, stdout=subprocess.PIPE, text=True
    )
    if not done.stdout:
        sys.exit(f"`farm optimize` exited with status {done.returncode}")
    return json.loads(done.stdout) | {"pulled_after": (folder / "winners/manifest.json").stat().st_mtime - started}


def time_in_turns(ways, turns):
    """Returns, for each way, the lines of JSON that each of its runs printed."""
    runs, order = {way: [] for way in ways}, list(ways)
    with tempfile.TemporaryDirectory(prefix="farm-caches-") as scratch:
        for _ in range(turns):
            order.reverse()
            for way in order:
                output = subprocess.check_output(ways[way], env=os.environ | caches(f"{scratch}/{way}"), text=True)
                runs[way].append([json.loads(line) for line in output.splitlines() if line.startswith('{"name"')])
    return runs


def report(name, result):
    print(f"\n{name}: {result['verdict']}")
    print(f"  {result['hits']} hits, {result['misses']} misses; pulled {result['pulled_after']:.0f} s after the start")


def compare(runs):
    for part, first in enumerate(runs["farm"][0]):
        print(
            f"  {first['name']:18}{'first step, s':>14}{'step, ms':>10}{'over farm':>11}{'attention, ms':>15}  result"
        )
        steps = {way: statistics.median(run[part]["step_ms"] for run in each) for way, each in runs.items()}
        for way, each in runs.items():
            cold, attention = each[0][part], statistics.median(run[part].get("attention_ms", 0) for run in each)
            print(
                f"    {way:16}{cold['first_step_seconds']:14.1f}{steps[way]:10.3f}{steps[way] / steps['farm']:10.2f}x"
                f"{f'{attention:.3f}' if attention else '-':>15}  {cold['result']}"
            )


if __name__ == "__main__":
    main()
