"""Compares torch.compile by default, with max-autotune, and with max-autotune on the farm's winners.

    python benchmarks/inductor.py [--models transformer_block conv_net] [--json FILE]

One campaign tunes the models. Each contender is then a new process with empty caches, whose first call is timed alone.
The farm's program is the max-autotune one, under `farm run`. The processes stay alive, compile the model again so
that they have it both with and without CUDA graphs, and are timed in turns, in a new order each round:

  graphed, ungraphed   wall time over back-to-back calls
  device, host         of one ungraphed call: the GPU's own time after an L2 flush, and the time to queue it

Processes that run the same code differ by a few percent, so each figure is the median of `--processes` of them.
Each process ends with a profile of its kernels, which `--json` keeps. The last line of output is JSON.
"""

import argparse
import json
import os
import random
import select
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path

MODELS = Path(__file__).parents[1] / "jobs" / "torch_models.py"
FARM = [sys.executable, "-m", "farm"]
SMALL = {  # for a CPU
    "transformer_block": {"batch": 1, "length": 128, "width": 512, "dtype": "float32"},
    "conv_net": {"batch": 1, "size": 64, "width": 64, "blocks": 1, "dtype": "float32"},
}
MODES = {  # ungraphed and graphed
    "default": ("default", "reduce-overhead"),
    "max-autotune": ("max-autotune-no-cudagraphs", "max-autotune"),
}
ROUNDS, ROUND_SECONDS, PROFILED_CALLS = 21, 0.03, 50
TIMES = ("graphed", "ungraphed", "device", "host")


def user_program(name, mode, device, interactive):
    """Plays the user's program: compiles one model in `mode` and calls it.

    If `interactive`, it writes a line of JSON after each step and waits for a line of input. The steps are loading the
    model, its first call, and compiling the other variant. Then each empty line gets a round of timings, and any other
    line gets a profile and ends the run.
    """
    import torch

    from farm.tuners.sources import load_object

    torch.manual_seed(0)
    model, inputs = load_object(MODELS.parent, f"{MODELS.name}:{name}")(**(SMALL[name] if device == "cpu" else {}))
    model, inputs = model.to(device), [tensor.to(device) for tensor in inputs]
    finish = torch.cuda.synchronize if device == "cuda" else lambda: None

    def seconds(compiled, calls, wait=finish):
        finish()
        start = time.perf_counter()
        for _ in range(calls):
            compiled(*inputs)
        wait()
        return (time.perf_counter() - start) / calls

    def answer(**reply):
        print(json.dumps(reply), flush=True)
        return sys.stdin.readline()

    with torch.no_grad():
        expected = model(*inputs).float()
        variants = {each: torch.compile(model, mode=each) for each in MODES[mode]}
        if not interactive:
            return seconds(variants[mode], 3)
        answer()
        first = seconds(variants[mode], 1)
        from torch._dynamo.utils import counters

        from farm.measure.timers import timer

        counts = {key: counters["inductor"][key] for key in ("select_algorithm_autotune", "fxgraph_cache_hit")}
        answer(first_call_seconds=round(first, 2), **counts)
        ungraphed, graphed = variants.values()
        calls = max(1, int(ROUND_SECONDS / min(seconds(each, 3) for each in (ungraphed, graphed) * 2)))
        error = max(((each(*inputs).float() - expected).norm() / expected.norm()).item() for each in variants.values())
        on_device = timer(device, lambda: ungraphed(*inputs))
        reply = {"error": round(error, 6), "graphs_skipped": counters["inductor"]["cudagraph_skips"]}
        while answer(**reply) == "\n":
            seconds(graphed, 3)
            reply = {
                "graphed": 1e6 * seconds(graphed, calls),
                "ungraphed": 1e6 * seconds(ungraphed, calls),
                "host": 1e6 * seconds(ungraphed, 8, wait=lambda: None),  # too few to fill the GPU's queue
                "device": on_device(),
            }
        answer(**kernel_times(device, lambda: seconds(ungraphed, PROFILED_CALLS)))


def kernel_times(device, run):
    """Returns each kernel's microseconds in one call, longest first.

    The profiler slows a process for good, so this must come last.
    """
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU]) as profiled:
        run()
    total = attrgetter("self_device_time_total" if device == "cuda" else "self_cpu_time_total")
    events = sorted(filter(total, profiled.key_averages()), key=total, reverse=True)
    return {event.key: round(total(event) / PROFILED_CALLS, 1) for event in events}


class ContenderProcess:
    """Runs an interactive `user_program` with empty caches, and exchanges lines with it."""

    def __init__(self, command, folder):
        folder.mkdir(parents=True)
        self.log = folder / "log"
        caches = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TRITON_CACHE_DIR": str(folder / "triton")}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log.open("w")}
        self.process = subprocess.Popen(command, env=os.environ | caches, text=True, **pipes)

    def answer(self, timeout):
        """Returns the next reply. If none comes within `timeout` seconds, kills the process and raises."""
        is_ready = select.select([self.process.stdout], [], [], timeout)[0]
        if not is_ready or not (line := self.process.stdout.readline()):
            self.process.kill()
            raise RuntimeError(f"no answer:\n{self.log.read_text()[-3000:]}")
        return json.loads(line)

    def prompt(self, line=""):
        print(line, file=self.process.stdin, flush=True)

    def ask(self, timeout, line=""):
        self.prompt(line)
        return self.answer(timeout)


@contextmanager
def recording_failure(name, results):
    """Prints an exception and lists `name` as failed in the results, so that the other steps still run."""
    try:
        yield
    except Exception:
        results.setdefault("failed", []).append(name)
        print(f"FAILED: {name}\n{traceback.format_exc()}", flush=True)


def tune(options, folder):
    entries = [
        {"inductor": f"{MODELS.name}:{name}", "shapes": [SMALL[name] if options.device == "cpu" else {}]}
        | {"gemm_trials": options.gemm_trials, "fusion_trials": options.fusion_trials}
        for name in options.models
    ]
    (folder / MODELS.name).write_text(MODELS.read_text())
    (folder / "campaign.yaml").write_text(json.dumps({"hardware": options.device, "workloads": entries}))
    command = [*FARM, "tune", folder / "campaign.yaml", "--json"]
    finished = subprocess.run(command, stdout=subprocess.PIPE, timeout=options.tuning_timeout, check=True)
    return json.loads(finished.stdout)


def report_winners():
    """Prints and returns the winners, each with its gain over its baseline.

    A model's baseline is Inductor's own fusion with the same GEMM winners, so its gain is that of fusion tuning.
    """
    found = json.loads(subprocess.run([*FARM, "show", "--json"], stdout=subprocess.PIPE, check=True).stdout)
    for each in found:
        baseline, candidate = each["baseline_microseconds"] or 0, each["candidate"]
        each["gain"] = round(baseline / each["microseconds"], 3)
        if "gemms" in candidate:
            candidate = candidate | {"gemms": [list(choice.values()) for choice in candidate["gemms"].values()]}
        times = f"{each['microseconds']:.1f} us, {each['gain']}x its baseline, {each['roofline'] or 0:.0%} of roofline"
        print(f"  {each['workload']} {each['shape']}: {times}, {each['trials']} trials: {candidate}", flush=True)
    return found


def user_command(name, mode, options):
    return [sys.executable, __file__, "--program", name, "--mode", mode, "--device", options.device]


def pull(options, folder, results):
    """Pulls a folder with artifacts for each model. Nothing is being timed, so the pulls run side by side."""
    started, pulls = time.monotonic(), {}
    for name in options.models:
        command = shlex.join(user_command(name, "max-autotune", options))
        pulls[name] = subprocess.Popen([*FARM, "pull-database", "--out", folder / name, "--artifacts-from", command])
    for name, process in pulls.items():
        if process.wait(options.timeout):
            results.setdefault("failed", []).append(f"artifacts of {name}")
            subprocess.run([*FARM, "pull-database", "--out", folder / name], check=True)
    print(f"Pulled, with artifacts, in {time.monotonic() - started:.0f} s", flush=True)


def start_contenders(name, options, folder):
    caches = Path(tempfile.mkdtemp(dir=folder))
    tuned, run = user_command(name, "max-autotune", options), [*FARM, "run", "--database", folder / name]
    commands = {
        "farm": [*run, "--", *tuned],
        "farm with artifacts": [*run, "--load-artifacts", "--", *tuned],
        "default": user_command(name, "default", options),
        "max-autotune": tuned,
    }
    return {
        label: ContenderProcess([*commands[label], "--interactive"], caches / label.replace(" ", "-"))
        for label in commands
        if label in options.contenders
    }


@contextmanager
def ready_contenders(options, folder, results):
    """Starts each model's contenders, yields them once they have loaded the model, and kills them afterwards."""
    contenders = {name: start_contenders(name, options, folder) for name in options.models}
    try:
        for name, own in contenders.items():
            for label, contender in own.items():
                with recording_failure(f"starting {name}, {label}", results):
                    contender.answer(options.timeout)
        yield contenders
    finally:
        for own in contenders.values():
            for contender in own.values():
                contender.process.kill()


def time_processes(name, contenders, options, results):
    """Adds one set of processes to the results: first calls, times taken in shuffled turns, and profiles."""
    found = {}
    for label, contender in contenders.items():
        with recording_failure(f"{name}, {label}", results):
            found[label] = contender.ask(options.timeout) | {"misses": contender.log.read_text().count("MissWarning")}
    for label in found:
        contenders[label].prompt()  # all compile their variant with CUDA graphs side by side
    for label in found:
        found[label] |= contenders[label].answer(options.timeout)
    turns = (random.sample(list(found), len(found)) for _ in range(ROUNDS))
    rounds = [{label: contenders[label].ask(options.timeout) for label in order} for order in turns]
    for label, own in found.items():
        own |= {kind: round(statistics.median(each[label][kind] for each in rounds), 1) for kind in TIMES}
        results.setdefault(name, {}).setdefault(label, []).append(own)
        print(f"{name}, {label}: {own}", flush=True)
    for label in found:
        with recording_failure(f"profiling {name}, {label}", results):
            kernels = contenders[label].ask(options.timeout, "profile")
            results.setdefault("profiles", {}).setdefault(f"{name}, {label}", []).append(kernels)


def compare(name, processes):
    """Prints each contender's medians over its processes, and its speed-ups over max-autotune."""
    medians = {
        label: {kind: statistics.median(each[kind] for each in own) for kind in ("first_call_seconds", *TIMES)}
        for label, own in processes.items()
    }
    baseline = medians.get("max-autotune")
    for label, own in medians.items():
        cells = [
            f"{kind} {value:8.1f}" + (f" ({baseline[kind] / value:.3f}x max-autotune)" if baseline else "")
            for kind, value in own.items()
        ]
        print(f"{name:18} {label:20} {'  '.join(cells)}", flush=True)


def measure(options, folder, results):
    os.environ["FARM_HOME"] = str(folder / "home")
    for variable in ("FARM_DATABASE", "MLFLOW_TRACKING_URI", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ.pop(variable, None)
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
    with recording_failure("tuning", results):
        results["tuning"] = tune(options, folder)
        print(f"Tuned: {results['tuning']}", flush=True)
    with recording_failure("pulling", results):
        results["winners"] = report_winners()
        pull(options, folder, results)
    if {"tuning", "pulling"} & set(results.get("failed", ())):
        return
    random.seed(0)
    for _ in range(options.processes):
        with ready_contenders(options, folder, results) as contenders:
            for name, own in contenders.items():
                with recording_failure(name, results):
                    time_processes(name, own, options, results)
    for name in options.models:
        compare(name, results.get(name, {}))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=list(SMALL), default=list(SMALL))
    contenders = ["farm", "farm with artifacts", "default", "max-autotune"]
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=contenders)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--processes", type=int, default=3)
    parser.add_argument("--gemm-trials", type=int, default=16)
    parser.add_argument("--fusion-trials", type=int, default=16)
    parser.add_argument("--timeout", type=float, default=300, help="seconds for one first call")
    parser.add_argument("--tuning-timeout", type=float, default=900, help="seconds for tuning")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--program", help=argparse.SUPPRESS)
    parser.add_argument("--mode", help=argparse.SUPPRESS)
    parser.add_argument("--interactive", action="store_true", help=argparse.SUPPRESS)
    options, results = parser.parse_args(), {}
    if options.program:
        user_program(options.program, options.mode, options.device, options.interactive)
        return
    with tempfile.TemporaryDirectory(prefix="farm-inductor-", ignore_cleanup_errors=True) as folder:
        measure(options, Path(folder), results)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    print(json.dumps({key: value for key, value in results.items() if key not in ("winners", "profiles")}))
    sys.exit(1 if "failed" in results else 0)


if __name__ == "__main__":
    main()
