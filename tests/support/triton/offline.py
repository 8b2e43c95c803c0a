"""Compiles and traces for a GPU without opening it, as a GPU's builders do."""

import os
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
import tricky
import triton

from farm.runtime.triton import serving
from farm.tuners.protocol import Site
from farm.tuners.triton.tuner import TUNER


def compiles(tasks, candidate, hardware, root, scratch, shared_memory=232448):
    """Builds the candidate for each task. Returns each outcome, and whether each binary came from the cache."""
    results = []
    for task in tasks:
        hits = []
        triton.knobs.compilation.listener = lambda cache_hit, hits=hits, **_: hits.append(cache_hit)
        cases = tuple(replace(case, spec=case.spec | {"shared_memory": shared_memory}) for case in task.cases)
        try:
            TUNER.build(replace(task, cases=cases), candidate, Site(hardware, Path(root), Path(scratch)))
            results.append(("ok", hits))
        except Exception as error:
            results.append((error.outcome, hits))
    triton.knobs.compilation.listener = None
    return results


def real_arguments_hit_the_cache(candidate, hardware, root, scratch):
    """Runs the function itself, with only the launch left out. Returns whether each binary came from the cache."""
    from farm.runtime.triton.intercept import handled_by
    from farm.runtime.triton.launch import Launch
    from farm.tuners.sources import load_object
    from farm.tuners.triton.building import _Compiler

    class Pinned(_Compiler):
        """Compiles each autotuned launch on the candidate."""

        def autotuned(self, kernel, args, kwargs):
            launch = Launch(kernel, args, kwargs)
            launch.run(launch.config(candidate))

    os.environ["TRITON_CACHE_DIR"] = str(Path(scratch) / "triton" / "cache")
    load_object(Path(root), "kernels.py:matmul_kernel").fn.fn.device_caches.clear()
    hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    with handled_by(Pinned(hardware, 232448)):
        load_object(Path(root), "kernels.py:run_matmul")("cpu", 64, 64, 128)
    triton.knobs.compilation.listener = None
    return hits


def traced_configs(hardware, dynamic):
    """Returns the MODE and BLOCK of each config that torch.compile hands to its backend."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    configs = []

    def backend(graph, inputs):
        kernels = [
            kernel_side_table.get_kernel(n.kwargs["kernel_idx"]) for n in graph.graph.nodes if "kernel_idx" in n.kwargs
        ]
        configs.extend(
            (config.kwargs["MODE"], config.kwargs["BLOCK"]) for kernel in kernels for config in kernel.configs
        )
        return lambda *args: [torch.zeros(100)]

    def square(x):
        y = torch.empty_like(x)
        tricky.square[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel())
        return y

    with patch.object(serving, "hardware_of", lambda launch: hardware), patch("torch.utils._triton.has_triton"):
        torch.compiler.reset()
        torch.compile(square, backend=backend, fullgraph=True, dynamic=dynamic)(torch.ones(100))
    return configs
