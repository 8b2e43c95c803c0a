"""A program that compiles a tiny model under one pulled folder after another, and prints what came of each as JSON.

Its argument is a JSON list of steps. All share one Inductor cache, unless a step asks to `forget` it.
"""

import json
import os
import shutil
import sys
import warnings
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from unittest import mock

import tiny_models
import torch
from torch._dynamo.utils import counters
from torch._inductor.cudagraph_trees import get_manager
from torch._inductor.utils import run_and_get_code

import farm


def run(model, folder=None, device="cpu", mode=None, rows=None, forget=False, compiling=None, **options):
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
            output, sources = run_and_get_code(torch.compile(module, mode=mode, dynamic=False, options=compiling), x)
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}
        expected = module(x)
    return {
        "code": "".join(line for line in "".join(sources).splitlines(keepends=True) if not line.startswith("#")),
        "difference": ((output - expected).float().norm() / expected.float().norm()).item(),
        "misses": [str(each.message) for each in caught if each.category is farm.MissWarning],
        "cached": counters["inductor"]["fxgraph_cache_hit"],
        "benchmarks": counters["inductor"]["select_algorithm_autotune"] + counters["inductor"]["pad_mm_bench"],
        "has_cuda_graph": device == "cuda" and get_manager(0, create_if_none_exists=False) is not None,
    }


def keep_running(model, calls):
    """One compiled function, with Dynamo's defaults, through `calls`: a folder to apply first or None, and rows."""
    torch.compiler.reset()
    module, (x,) = getattr(tiny_models, model)()
    compiled, results = torch.compile(module), []
    for folder, rows in calls:
        if folder:
            farm.apply(folder)
        counters.clear()
        with warnings.catch_warnings(record=True) as caught, torch.no_grad():
            warnings.simplefilter("always")
            torch.testing.assert_close(compiled(x[:rows].clone()), module(x[:rows]))
        misses = [str(each.message) for each in caught if each.category is farm.MissWarning]
        results.append({"compiled": counters["aot_autograd"]["total"], "misses": misses})
    return results


def take(step):
    """A step may first make some of the adapter's `modules` and `functions` fail, as a changed PyTorch would."""
    with ExitStack() as changed:
        for name in step.pop("functions", ()):
            changed.enter_context(mock.patch(name, side_effect=AttributeError("it has moved")))
        for name in step.pop("modules", ()):
            changed.callback(sys.modules.__setitem__, name, import_module(name))
            sys.modules[name] = None
        return (keep_running if "calls" in step else run)(**step)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps([take(step) for step in json.loads(sys.argv[1])]))
