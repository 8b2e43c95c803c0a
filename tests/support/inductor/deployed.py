"""A program that compiles a tiny model under one pulled folder after another, and prints what came of each as JSON.

Its argument is a JSON list of steps. All share one Inductor cache, unless a step asks to `forget` it.
"""

import json
import os
import shutil
import sys
import warnings
from pathlib import Path

import tiny_models
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

import farm


def run(model, folder=None, device="cpu", mode=None, rows=None, forget=False, **options):
    if forget:
        for cache in ("fxgraph", "aotautograd"):
            shutil.rmtree(Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]) / cache, ignore_errors=True)
    if folder:
        farm.apply(folder, **options)
    module, (x,) = getattr(tiny_models, model)()
    module, x = module.to(device), x[:rows].clone().to(device)
    counters.clear()
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        try:
            output, sources = run_and_get_code(torch.compile(module, mode=mode, dynamic=False), x)
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}
        expected = module(x)
    return {
        "code": "".join(line for line in "".join(sources).splitlines(keepends=True) if not line.startswith("#")),
        "difference": ((output - expected).float().norm() / expected.float().norm()).item(),
        "misses": [str(each.message) for each in caught if each.category is farm.MissWarning],
        "cached": counters["inductor"]["fxgraph_cache_hit"],
        "benchmarks": counters["inductor"]["select_algorithm_autotune"] + counters["inductor"]["pad_mm_bench"],
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps([run(**step) for step in json.loads(sys.argv[1])]))
