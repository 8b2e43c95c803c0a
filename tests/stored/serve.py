"""Serves the winners of format_1 as a user's program would: `serve.py CASE`, in a copy of that folder.

A miss, a fallback or a result that differs from PyTorch's is an error. It prints as JSON what shows that a winner ran.
"""

import json
import logging
import os
import sys
import warnings

import torch

import farm


def load_kernels():
    x, weight, bias = torch.randn(16, 64), torch.randn(32, 64), torch.randn(32)
    named = farm.load("pulled", "projection")
    # No entry has this name, so farm builds the function and looks its key up.
    by_key = farm.load("pulled", "dense", m=16, n=32, k=64, bias=True, activation="relu")
    for kernel in (named, by_key):
        assert_close(kernel(x, weight, bias), torch.nn.functional.linear(x, weight, bias).relu())
    norm = farm.load("pulled", "rms_norm", rows=8, width=64)
    assert_close(norm(x[:8], weight[0]), torch.nn.functional.rms_norm(x[:8], [64], weight[0], 1e-6))
    return [[kernel.name, kernel.microseconds] for kernel in (named, by_key, norm)]


def compile_model():
    from models import classifier

    model, (x,) = classifier()
    options = {"database": "pulled", "strict": True}
    compiled = torch.compile(model, backend="farm", options=options | {"keep_pytorch": False})
    assert_close(compiled(x), model(x))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(x)

    log, handler = [], logging.Handler()
    handler.emit = lambda record: log.append(record.getMessage())
    logging.getLogger("farm").addHandler(handler)
    torch.compiler.reset()
    assert_close(torch.compile(model, backend="farm", options=options)(x), model(x))
    return {"operators": sorted({event.name for event in profile.events()}), "log": log}


def apply_to_inductor():
    from models import waves
    from torch._inductor.utils import run_and_get_code

    farm.apply("pulled", on_miss="error")
    model, (x,) = waves()
    output, sources = run_and_get_code(torch.compile(model, dynamic=False), x)
    assert_close(output, model(x))

    # Another graph with the same product misses its fusion settings, and only those.
    farm.apply("pulled")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(torch.compile(model.project, dynamic=False)(x), model.project(x))
    return {"code": "".join(sources), "misses": [str(x.message) for x in caught if x.category is farm.MissWarning]}


def apply_to_triton():
    farm.apply("pulled", on_miss="error")
    import triton_kernels as kernels

    def block_of(kernel, run, n, expected):
        assert_close(run("cpu", n), expected(kernels.ramp("cpu", n)))
        return kernel.best_config.kwargs["BLOCK"]

    found = {
        "autotuned": block_of(kernels.scale, kernels.run_scale, 8000, lambda x: 3 * x),
        "captured": block_of(kernels.add, kernels.run_add, 100, lambda x: x + 1),
        "bucket": block_of(kernels.add, kernels.run_add, 400, lambda x: x + 1),
    }
    assert_close(kernels.run_negate("cpu", 100), -kernels.ramp("cpu", 100))
    try:
        kernels.negate[(1,)](torch.ones(8), torch.ones(8), 8, BLOCK=8)
    except farm.MissError as error:
        found["jit_miss"] = str(error)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found["predicted"] = [block_of(kernels.scale, kernels.run_scale, n, lambda x: 3 * x) for n in (400, 240000)]
    heuristic = farm.load_heuristic("pulled", "scale")
    found["asked"] = [heuristic.predict(N=n).configs[0]["BLOCK"] for n in (400, 240000)]
    return found | {"misses": [str(x.message) for x in caught if x.category is farm.MissWarning]}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


if __name__ == "__main__":
    sys.path.insert(0, os.getcwd())
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.filterwarnings("error", category=farm.MissWarning)
    warnings.filterwarnings("error", category=farm.errors.FallbackWarning)
    with torch.no_grad():
        print(json.dumps(globals()[sys.argv[1]]()))
