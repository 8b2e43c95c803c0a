"""Runs `farm optimize` on unchanged programs, and sets its verdict beside the programs' own timings.

    pip install transformers flash-linear-attention==0.6.2
    python benchmarks/optimize.py [PROGRAM ...] [--minutes N] [--folder DIR]

The independent timing has none of farm's timers in it. It starts a program once in each way, stock and under
`farm run`, with empty compile caches, and then has those processes take turns at a few steps. Stock Triton autotunes
only there: `farm optimize` is given its choices, so its own comparison does not show that first call.
"From nothing to served" lasts until the winners are pulled, plus the first step under `farm run`.
With --folder, a second command resumes the tuning.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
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
    parser.add_argument("--turns", type=int, default=9, help="of the independent timing")
    parser.add_argument("--steps", type=int, default=10, help="in each turn")
    parser.add_argument("--folder", type=Path, help="where to keep the database and the winners")
    arguments = parser.parse_args()
    if unknown := set(arguments.programs) - set(PROGRAMS):
        parser.error(f"no such program: {', '.join(unknown)}")
    for name in arguments.programs or PROGRAMS:
        with tempfile.TemporaryDirectory(prefix="farm-benchmark-") as scratch, ExitStack() as running:
            folder, (options, stock) = (arguments.folder or Path(scratch)).absolute() / name, PROGRAMS[name]
            command, ways = command_of(name), {}
            for way, more in stock.items():
                ways[way] = running.enter_context(closing(Way([*command, *more], Path(scratch, way))))
            result = optimize([*with_stock_choices(Path(scratch), folder), *command, *options], folder, arguments)
            print(f"\n{name}: {result['verdict']}")
            print(f"  {result['hits']} hits, {result['misses']} misses; pulled after {result['pulled_after']:.0f} s")
            served = [*FARM, "run", "--database", str(folder / "winners"), "--", *command, *options]
            ways["farm"] = running.enter_context(closing(Way(served, Path(scratch, "farm"))))
            first_steps = sum(part["seconds"] for part in ways["farm"].first.values())
            print(f"  from nothing to served: {result['pulled_after'] + first_steps:.0f} s", flush=True)
            report(ways, time_in_turns(ways, arguments.turns, arguments.steps), profiles(ways))


def command_of(name):
    return [sys.executable, str(Path(__file__).resolve().with_name("programs") / f"{name}.py")]


def caches(folder):
    return {name: f"{folder}/{name}" for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "FARM_CACHE_DIR")}


class Way:
    """Runs one way of a program until it has taken its first steps, and then asks it for more."""

    def __init__(self, command, cache):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([*command, "--on-request"], env=os.environ | caches(cache), **pipes)
        self.first = self._answer()

    def ask(self, request):
        print(request, file=self._process.stdin, flush=True)
        return self._answer()

    def close(self):
        self._process.communicate()

    def _answer(self):
        for line in self._process.stdout:
            if line.startswith('{"'):
                return json.loads(line)
        sys.exit(f"{' '.join(self._process.args)} exited with status {self._process.wait()}")


def with_stock_choices(scratch, folder):
    """Returns the start of a command that gives Triton what its autotuner has chosen so far, but no compiled code."""
    choices, cache = list(scratch.glob("*/TRITON_CACHE_DIR/*/*.autotune.json")), folder / "choices"
    for file in choices:
        (cache / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, cache / file.parent.name)
    return ["env", f"TRITON_CACHE_DIR={cache}"] if choices else []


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


def time_in_turns(ways, turns, steps):
    """Returns each way's answer in each turn."""
    answers, order = {name: [] for name in ways}, list(ways)
    for _ in range(turns):
        order.reverse()
        for name in order:
            answers[name].append(ways[name].ask(steps))
    return answers


def profiles(ways):
    """Returns the times of each way's kernels. Call it last, since the profiler slows later launches."""
    return {name: way.ask("profile") for name, way in ways.items()}


def report(ways, answers, kernels):
    for part in ways["farm"].first:
        print(f"  {part:18}first step, s  step, ms  over farm  kernels, ms  attention, ms  result")
        steps = {name: statistics.median(answer[part]["ms"] for answer in each) for name, each in answers.items()}
        for name, way in ways.items():
            first, times = way.first[part], kernels[name][part]
            attention = sum(ms for kernel, ms in times.items() if "triton_tem" in kernel and "flex_attention" in kernel)
            print(
                f"    {name:16}{first['seconds']:13.1f}{steps[name]:10.3f}{steps[name] / steps['farm']:10.2f}x"
                f"{sum(times.values()):13.3f}{attention:15.3f}  {first['result']}"
            )


if __name__ == "__main__":
    main()
