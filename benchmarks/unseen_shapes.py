"""Collects, learns and pulls a heuristic for the RMS norm of jobs/heuristics.yaml, then runs 20 unseen shapes.

    python benchmarks/unseen_shapes.py [--interpreter]

Regret is the time of the config that `farm.apply` launches over that of the best in the whole space, as a geometric
mean; where the heuristic is unsure, stock autotuning runs and its choice counts. `stock` is the best of the kernel's
own configs at each shape, and `fixed` the best single config in hindsight. `--interpreter` rehearses on tiny shapes
with no GPU, where times mean nothing. The last line of output is JSON.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import yaml

import farm
from farm.campaign.sampling import draw_shapes
from farm.canonical import canonical
from farm.tuners.entry import Sample
from farm.tuners.space import Space

JOBS = Path(__file__).parents[1] / "jobs"
UNSEEN, ROUNDS = 20, 3
TINY = {"count": 8, "ranges": {"rows": {"from": 1, "to": 4}, "columns": {"from": 64, "to": 1024, "multiple_of": 16}}}
TINY_SPACE = {"BLOCK_ROWS": [1, 4], "BLOCK_COLUMNS": [256], "num_warps": [4], "constraints": "num_warps > 0"}


def run_farm(folder, seconds, *arguments):
    """Runs a farm command on the databases in `folder`, notes its duration in `seconds`, and returns its output."""
    state = {"FARM_DATABASE": f"sqlite:///{folder}/farm.db", "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
    start = time.monotonic()
    command = [sys.executable, "-m", "farm", *map(str, arguments)]
    output = subprocess.run(command, env=os.environ | state, stdout=subprocess.PIPE, text=True, check=True).stdout
    seconds[arguments[0]] = round(time.monotonic() - start, 1)
    return output


def unseen_shapes(sample):
    """Draws shapes from the campaign's ranges, other than those that the campaign itself draws."""
    seen = draw_shapes(Sample(**sample))
    others = draw_shapes(Sample(**sample | {"seed": 1, "count": UNSEEN + len(seen)}))
    return [shape for shape in others if shape not in seen][:UNSEEN]


def knobs_of(config):
    return config.kwargs | {"num_warps": config.num_warps}


def time_configs(norms, configs, shape, device):
    """Returns each config's median time, by the farm's own timer but outside its search and its database."""
    import triton

    from farm.measure.interleaved import time_interleaved
    from farm.measure.timers import timer

    x, weight = norms.operands(device, **shape)
    arguments = (x, weight, x.new_empty(x.shape), shape["rows"], shape["columns"], norms.EPSILON)
    timers = {}
    for config in configs:
        launch = norms.rms_norm_kernel.fn[(triton.cdiv(shape["rows"], config["BLOCK_ROWS"]),)]
        launch(*arguments, **config)
        timers[canonical(config)] = timer(device, partial(launch, *arguments, **config))
    rounds = ROUNDS if device == "cuda" else 1
    samples = time_interleaved(timers, until=lambda timings: timings.rounds == rounds).samples
    return {key: median(times) for key, times in samples.items()}


def launch_and_check(norms, shape, device):
    """Returns the config that an unchanged call runs, and whether it was predicted. Raises if the result is wrong."""
    import torch

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.manual_seed(0)
        actual = norms.run_rms_norm(device, **shape)
    torch.manual_seed(0)
    torch.testing.assert_close(actual.float(), norms.expected_rms_norm(device, **shape), rtol=1e-2, atol=1e-2)
    return knobs_of(norms.rms_norm_kernel.best_config), any("predicted" in str(each.message) for each in caught)


def evaluate(entry, pulled, is_published, device):
    """Runs the unseen shapes under `farm.apply`, and returns the regrets of the heuristic and of its baselines."""
    sys.path.insert(0, str(JOBS))
    import norms

    farm.apply(pulled)
    heuristic = farm.load_heuristic(pulled, "rms_norm_kernel") if is_published else None
    knobs = {name: values for name, values in entry["space"].items() if name != "constraints"}
    own = [knobs_of(config) for config in norms.rms_norm_kernel.configs]
    configs = [*own, *Space(knobs, constraints=[entry["space"]["constraints"]]).listing()]
    rows, tables = [], []
    for shape in unseen_shapes(entry["sample"]):
        config, is_predicted = launch_and_check(norms, shape, device)
        times = time_configs(norms, configs, shape, device)
        tables.append(regrets := {key: each / min(times.values()) for key, each in times.items()})
        five = heuristic.predict(top_k=5, **shape).configs if is_predicted else [config]
        top_5 = min(regrets[canonical({name: each[name] for name in config})] for each in five)
        rows.append((regrets[canonical(config)], top_5, min(regrets[canonical(each)] for each in own), is_predicted))
        print(f"{shape}: {rows[-1][0]:.3f} with {config}{'' if is_predicted else ' (unsure)'}", flush=True)
    top_1, top_5, stock, predicted = zip(*rows, strict=True)
    return {
        "top_1": geometric_mean(top_1),
        "top_5": geometric_mean(top_5),
        "worst": max(top_1),
        "answered": sum(predicted) / len(rows),
        "stock": geometric_mean(stock),
        "fixed": min(geometric_mean(table[key] for table in tables) for key in tables[0]),
        "shapes": len(rows),
        "configs": len(tables[0]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--interpreter", action="store_true", help="rehearse with no GPU")
    parser.add_argument("--minutes", type=float, default=0.75, help="the most that collecting may take (0.75)")
    arguments = parser.parse_args()
    entry = yaml.safe_load((JOBS / "heuristics.yaml").read_text())["workloads"][0]
    if arguments.interpreter:
        os.environ["TRITON_INTERPRET"] = "1"
        entry |= {"sample": TINY, "space": TINY_SPACE}
    hardware, seconds = "interpreter" if arguments.interpreter else "cuda", {}
    with tempfile.TemporaryDirectory(prefix="farm-unseen-") as scratch:
        folder = Path(scratch)
        (folder / "norms.py").write_text((JOBS / "norms.py").read_text())
        campaign = {"hardware": hardware, "budget": {"minutes": arguments.minutes}, "workloads": [entry]}
        (folder / "collect.yaml").write_text(yaml.safe_dump(campaign))
        tuned = json.loads(run_farm(folder, seconds, "tune", folder / "collect.yaml", "--json"))
        (learned,) = json.loads(run_farm(folder, seconds, "learn", "--json"))
        run_farm(folder, seconds, "pull-database", "--out", folder / "pulled", "--hardware", hardware)
        print(f"{tuned['measured']} trials; seconds: {seconds}; learned: {learned}", flush=True)
        result = evaluate(entry, folder / "pulled", learned["published"], "cpu" if arguments.interpreter else "cuda")
    print(json.dumps({name: round(value, 4) for name, value in result.items()} | {"published": learned["published"]}))


if __name__ == "__main__":
    main()
