"""Measures how much sooner than the stock tuners the farm finds as good a kernel, as a JSON line for each comparison.

  cpu            MetaSchedule at equal trials (192)
  avx512, cuda   the time to match stock MetaSchedule's best after 256 trials (fp32), or 128 (fp16)
  triton         all of 432 configs, then a guided search of them, against @triton.autotune
  kernels        fp32 dense and conv2d winners against PyTorch
  scaling        trials a second with four one-core workers against one: as four nodes, and as one node's slots

Both tuners start from empty caches, and their clocks include starting Python. The farm's runs from submitting to a
running cluster until the winner is decided. To match, it tries growing budgets, each on an empty database.
"""

import argparse
import json
import os
import statistics
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch

from benchmarks.versus.harness import Harness, median_times
from farm.compiler.tir.toolchain import STATIC_SHARED_MEMORY, target_config
from farm.hardware.cpu import cpu_class, usable_cores
from farm.hardware.gpus import visible_gpus
from farm.measure.timers import GpuTimer
from farm.tuners.metaschedule.tuner import TUNER
from farm.tuners.protocol import Site
from tests.support.metaschedule import discover

HELPERS = Path(__file__).parent / "versus"
CORES = len(usable_cores())


def conv(size, in_channels, out_channels, kernel_size, stride=1):
    channels = {"in_channels": in_channels, "out_channels": out_channels}
    window = {"kernel_size": kernel_size, "stride": stride, "padding": kernel_size // 2}
    return {"batch": 1, "height": size, "width": size} | channels | window


SHAPES = {
    "dense": {"m": 128, "n": 3072, "k": 768},
    "batch_matmul": {"batch": 12, "m": 128, "n": 128, "k": 64},
    "conv2d": conv(28, 128, 128, 3),
    "depthwise_conv2d": {"batch": 1, "channels": 144, "height": 56, "width": 56, "kernel_size": 3, "padding": 1},
    "softmax": {"m": 1536, "n": 128},
    "layer_norm": {"m": 512, "n": 768},
}
GPU_DENSE = {"m": 2048, "n": 3072, "k": 768}
KERNELS = {
    "dense": [SHAPES["dense"], {"m": 128, "n": 768, "k": 3072}, {"m": 512, "n": 512, "k": 512}],
    "conv2d": [SHAPES["conv2d"], conv(56, 64, 64, 3), conv(14, 256, 512, 3, 2), conv(14, 1024, 256, 1)],
}


def metaschedule(options):
    """Yields a comparison with stock MetaSchedule for each seed, at the first budget that comes within 3% of it."""
    on_gpu = options.row == "cuda"
    hardware = visible_gpus()[0].hardware if on_gpu else cpu_class(options.threads)
    if not hardware.matches(options.row):
        sys.exit(f"this machine is {hardware}, not {options.row}")
    shape = options.shape or (GPU_DENSE if on_gpu and options.op == "dense" else SHAPES[options.op])
    entry = {"op": options.op, "dtype": "float16" if on_gpu else "float32", "shapes": [shape]}
    trials = options.trials or {"cpu": 192, "avx512": 256, "cuda": 128}[options.row]
    budgets = [trials] if options.row == "cpu" else [*(budget for budget in (8, 32) if budget < trials), trials]
    torch.set_num_threads(hardware.threads)
    for seed in options.seeds:
        with Harness(CORES) as harness:
            site = Site(hardware, harness.folder, harness.folder)
            task = discover(site, **entry)
            stock_seconds, stock_trials = stock_metaschedule(
                harness, task, hardware, trials, seed, options.cheap_import
            )
            bench = TUNER.bench(task, site)
            timers = {
                "stock": best_checked_kernel(stock_trials, task, bench, site).time,
                "pytorch": bench.baseline()[1],
            }
            for budget in budgets:
                campaign = harness.tune(entry, hardware=[hardware.name], budget={"trials": budget})
                times = median_times(timers | {"farm": checked_kernel(campaign.winner, task, bench, site).time})
                report(budget, campaign, times)
                if times["farm"] <= 1.03 * times["stock"]:
                    break
            valid = [trial["microseconds"] for trial in stock_trials if trial["outcome"] == "ok"]
            yield {
                "row": options.row,
                "hardware": hardware.name,
                **entry,
                "seed": seed,
                "cheap_import": options.cheap_import,
                "stock_trials": len(stock_trials),
                "stock_valid": len(valid),
                "stock_own_microseconds": round(min(valid), 2),
                **comparison(harness, campaign, stock_seconds, times, 0.03),
            }


def stock_metaschedule(harness, task, hardware, trials, seed, cheap_import):
    """Runs stock MetaSchedule on the task, and returns its seconds and its trials."""
    # TVM's own tags for GPU targets have this limit.
    limit = {"max_shared_memory_per_block": STATIC_SHARED_MEMORY} if hardware.kind == "cuda" else {}
    job = {
        "module": task.workload["definition"]["module"],
        "target": target_config(hardware) | limit,
        "work_dir": str(harness.folder / "stock"),
        "trials": trials,
        "cores": CORES,
        "seed": seed,
        "cheap_import": cheap_import,
    }
    (harness.folder / "job.json").write_text(json.dumps(job))
    seconds, _ = harness.run_stock(
        HELPERS / "stock_tvm.py", harness.folder / "job.json", TVM_NUM_THREADS=str(hardware.threads)
    )
    return seconds, TUNER.read_foreign(harness.folder / "stock").trials


def checked_kernel(candidate, task, bench, site):
    kernel = bench.load(candidate, TUNER.build(task, candidate, site))
    kernel.check()
    return kernel


def best_checked_kernel(trials, task, bench, site):
    """Returns stock's fastest kernel that passes the farm's check, since stock checks no output."""
    for trial in sorted((trial for trial in trials if trial["outcome"] == "ok"), key=lambda t: t["microseconds"]):
        try:
            return checked_kernel(trial["candidate"], task, bench, site)
        except Exception as error:
            print(f"skipping a stock record: {str(error)[:200]}", file=sys.stderr)
    sys.exit("stock found no valid kernel")


def triton(options):
    """Yields two comparisons with @triton.autotune: one that measures every config, and one with a guided search."""
    os.environ["CONFIG_STRIDE"] = str(options.config_stride)
    kernels, size = import_module("benchmarks.versus.matmul"), (options.shape or {}).get("size", 4096)
    entry = {"triton": "matmul.py:run", "reference": "matmul.py:expected", "shapes": [{"size": size}]}
    count = len(kernels.CONFIGS)
    with Harness(CORES) as harness:
        stock_seconds, output = harness.run_stock(HELPERS / "matmul.py", SIZE=str(size))
        stock, operands = json.loads(output.splitlines()[-1]), kernels.operands("cuda", size)
        guided = [options.trials] if options.trials else [budget for budget in (48, 96) if budget < count]
        for row, budgets, margin in (("triton", [count], 0.02), ("triton-guided", guided, 0.03)):
            for budget in budgets:
                campaign = harness.tune(entry, files=[kernels.__file__], hardware=["cuda"], budget={"trials": budget})
                configs = {"stock": stock, "farm": campaign.winner}
                timers = {
                    name: GpuTimer(partial(kernels.matmul, *operands, config)) for name, config in configs.items()
                }
                times = median_times(timers | {"pytorch": GpuTimer(partial(torch.mm, *operands))})
                report(budget, campaign, times)
                if times["farm"] <= (1 + margin) * times["stock"] or budget == budgets[-1]:
                    facts = {"row": row, "hardware": campaign.finals[-1]["hardware"], "size": size, "configs": count}
                    yield facts | comparison(harness, campaign, stock_seconds, times, margin)
                    break


def report(budget, campaign, times):
    timed = ", ".join(f"{name} {value:.1f}" for name, value in times.items())
    print(f"farm: {budget} trials in {campaign.seconds:.1f} s; microseconds: {timed}", file=sys.stderr, flush=True)


def comparison(harness, campaign, stock_seconds, times, margin):
    """Returns the figures that the comparisons share. The farm has matched if it is within `margin` of stock's time."""
    return {
        "stock_seconds": round(stock_seconds, 1),
        "farm_trials": len(campaign.trials),
        "farm_valid": sum(trial["outcome"] == "ok" for trial in campaign.trials),
        "farm_seconds": round(campaign.seconds, 1),
        "farm_seconds_to_first_trial": round(campaign.trials[0]["time"] - campaign.started, 1),
        "cluster_start_seconds": round(harness.cluster_seconds, 1),
        "sooner": round(stock_seconds / campaign.seconds, 2),
        "microseconds": {name: round(value, 2) for name, value in times.items()},
        "matched": times["farm"] <= (1 + margin) * times["stock"],
        "speed_over_stock": round(times["stock"] / times["farm"], 3),
        "speed_over_pytorch": round(times["pytorch"] / times["farm"], 3),
    }


def kernels(options):
    """Yields the speed-ups of tuned dense and convolution layers over PyTorch."""
    hardware = cpu_class(options.threads)
    entries = [{"op": op, "shapes": shapes} for op, shapes in KERNELS.items()]
    with Harness(CORES) as harness:
        campaign = harness.tune(*entries, hardware=[hardware.name], budget={"trials": options.trials or 48})
    ratios = [final["baseline"]["microseconds"] / final["finalists"][0]["microseconds"] for final in campaign.finals]
    yield {
        "row": "kernels",
        "hardware": hardware.name,
        "farm_seconds": round(campaign.seconds, 1),
        "speed_over_pytorch": round(statistics.geometric_mean(ratios), 3),
        "each": [[f["name"], f["shape"], round(ratio, 3)] for f, ratio in zip(campaign.finals, ratios, strict=True)],
    }


def scaling(options):
    """Yields the trials a second of one task on one worker, on several nodes, and on several slots of one node.

    The clock starts at the task's first record, and only later records count.
    """
    entry, workers = {"op": options.op, "shapes": [options.shape or SHAPES[options.op]]}, min(4, CORES)
    rates = {}
    for name, nodes, cores in (("one", 1, 1), ("nodes", workers, 1), ("slots", 1, workers)):
        with Harness(cores, nodes) as harness:
            trials = harness.tune(entry, hardware=["cpu"], threads=[1], budget={"trials": options.trials or 192}).trials
        first, last = trials[0]["time"], trials[-1]["time"]
        rates[name] = round(sum(trial["time"] > first + 0.05 for trial in trials) / (last - first), 2)
        repeated = sum("repeats" in trial for trial in trials)
        print(f"{name}: {rates[name]} trials a second; {repeated} timed again for noise", file=sys.stderr, flush=True)
    ratios = {name: round(rates[name] / rates["one"], 2) for name in ("nodes", "slots")}
    yield {"row": "scaling", "workers": workers, "trials_per_second": rates, "ratios": ratios}


ROWS = dict.fromkeys(("cpu", "avx512", "cuda"), metaschedule) | {
    "triton": triton,
    "kernels": kernels,
    "scaling": scaling,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("row", nargs="?", default="cpu", choices=ROWS)
    parser.add_argument("--op", default="dense", choices=SHAPES)
    parser.add_argument("--shape", type=json.loads, help='as JSON; for triton, {"size": N}')
    parser.add_argument("--trials", type=int, help="for triton, those of the guided search")
    parser.add_argument("--threads", type=int, help="default: the usable physical cores")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1], help="a comparison for each")
    parser.add_argument("--cheap-import", action="store_true", help="stock TVM imports only its target's intrinsics")
    parser.add_argument("--config-stride", type=int, default=1, help="for triton, keep every Nth config")
    arguments = parser.parse_args()
    for line in ROWS[arguments.row](arguments):
        print(json.dumps(line), flush=True)
