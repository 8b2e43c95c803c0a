"""Compiles and traces for a GPU without opening it, as a GPU's builders do."""

import os
import re
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import fixed
import torch
import tricky
import triton
from triton.compiler import CompiledKernel

import farm
from farm.runtime.triton import serving
from farm.runtime.triton.hazards import Hazards
from farm.runtime.triton.launch import Launch
from farm.tuners.protocol import Site
from farm.tuners.sources import load_object
from farm.tuners.triton.discovery import _kernel_space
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


def square(x: torch.Tensor, wrap=lambda kernel: kernel) -> torch.Tensor:
    y = torch.empty_like(x)
    wrap(tricky.square)[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel())
    return y


@torch.library.triton_op("farm_tests::traced_square", mutates_args=())
def square_operator(x: torch.Tensor) -> torch.Tensor:
    return square(x, torch.library.wrap_triton)


def at_least_the_row(configs, named_args, **_):
    return [config for config in configs if config.kwargs["BLOCK"] >= named_args["N"]]


one_block = triton.autotune(
    [triton.Config({"MODE": mode, "BLOCK": block}) for block in (128, 256) for mode in (0, 1)],
    key=[],
    prune_configs_by={"early_config_prune": at_least_the_row},
)(tricky.square.fn)


def pruned_square(x):
    y = torch.empty_like(x)
    one_block[(1,)](x, y, x.numel())
    return y


def run_pruned_square(device):
    return pruned_square(torch.randn(100, device=device))


@contextmanager
def tracing(hardware):
    """Lets torch.compile trace launches for an absent GPU. Yields a backend, and the configs that reach it."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    configs = []

    def backend(graph, inputs):
        nodes = [node for node in graph.graph.nodes if "kernel_idx" in node.kwargs]
        for kernel in (kernel_side_table.get_kernel(node.kwargs["kernel_idx"]) for node in nodes):
            configs.append([(config.kwargs["MODE"], config.kwargs.get("BLOCK")) for config in kernel.configs])
        return lambda *args: [torch.zeros(100)]

    with patch.object(serving, "hardware_of", lambda launch: hardware), patch("torch.utils._triton.has_triton"):
        torch.compiler.reset()
        yield backend, configs


def traced_configs(hardware, function, dynamic, *layouts):
    """Calls a compiled function on a tensor of each (length, stride). Returns each graph's (MODE, BLOCK) pairs."""
    with tracing(hardware) as (backend, configs):
        compiled = torch.compile(globals()[function], backend=backend, fullgraph=True, dynamic=dynamic)
        for length, stride in layouts:
            compiled(torch.empty_strided([length], [stride]))
    return configs


def traced_on_a_small_device(hardware, too_large):
    stock = tricky.square.fn.run

    def run(*args, **kwargs):
        if kwargs["BLOCK"] == too_large:
            raise triton.OutOfResources(256 << 10, 227 << 10, "shared memory")
        return stock(*args, **kwargs)

    with patch.object(tricky.square.fn, "run", run):
        return traced_configs(hardware, "square", False, (100, 1))


def traced_across_pulls(hardware, folders):
    """Calls one compiled function under each folder in turn, and returns each graph's configs."""
    with tracing(hardware) as (backend, configs):
        compiled = torch.compile(square, backend=backend, fullgraph=True)
        for folder in folders:
            farm.apply(folder)
            compiled(torch.ones(100))
    return configs


def operator_under_each(hardware, folders):
    """Traces a `triton_op` under each folder. Returns AOTAutograd's cache keys, and the configs in its graphs."""
    from torch._functorch._aot_autograd import autograd_cache

    stock, keys = autograd_cache.autograd_cache_key, []

    def cache_key(*args, **kwargs):
        keys.append((found := stock(*args, **kwargs))[0])
        return found

    class LoweringError(Exception):
        """Ends a compilation where Inductor would need the GPU."""

    with tracing(hardware) as (backend, configs), patch.object(autograd_cache, "autograd_cache_key", cache_key):

        def lower(graph, inputs, **_):
            backend(graph, inputs)
            raise LoweringError

        from torch._inductor.compile_fx import compile_fx

        for folder in folders:
            farm.apply(folder)
            with suppress(torch._dynamo.exc.BackendCompilerFailed), torch._inductor.config.patch(pattern_matcher=False):
                torch.compile(lambda x: square_operator(x) + 1, backend=partial(compile_fx, inner_compile=lower))(
                    torch.ones(100)
                )
    return keys, configs


def kept_binaries(hardware, candidate):
    """Launches a candidate that changes a constant. Returns the block of what ran, and of what the program may keep."""
    from farm.runtime.triton.launch import Launch
    from farm.tuners.triton.building import _offline

    kernel, ran = fixed.scale, []

    def compile_only(kernel, *args, warmup, stock=kernel.farm_run, **kwargs):
        binary = stock(kernel, *args, warmup=True, **kwargs)
        ran.extend([] if warmup else [binary])
        return binary

    def block(binary):
        return int(re.search(r"tt.make_range {end = (\d+)", binary.asm["ttir"])[1])

    args, kwargs = (torch.empty(100), torch.empty(100), 100, 4, 16), {"grid": (7,), "warmup": False}
    launch = Launch(kernel, args, kwargs)
    with (
        _offline(hardware),
        patch.object(kernel, "farm_run", compile_only),
        patch.object(CompiledKernel, "_init_handles"),
    ):
        run = launch.launcher(launch.config(candidate))
        kept = [run(*args, **kwargs), run(*args, **kwargs | {"warmup": True})]
        return [block(binary) for binary in ran], [block(binary) for binary in kept]


def moded_square(x):
    y = torch.empty_like(x)
    modes_only[(2,)](x, y, x.numel(), BLOCK=64)
    return y


modes_only = triton.autotune([triton.Config({"MODE": mode}) for mode in (0, 1)], key=[])(tricky.square.fn)


def run_moded_square(device):
    return moded_square(torch.randn(100, device=device))


def compiled_code(hardware, candidate):
    """Compiles fixed.py's prefix sums as the candidate changes them. Returns the binary's name, IR and registers."""
    from farm.runtime.triton.intercept import handled_by
    from farm.runtime.triton.launch import Launch
    from farm.tuners.triton.building import _Compiler

    launch = Launch(fixed.tuned_prefix_sums, (torch.empty(24), torch.empty(24)), {"grid": (4, 3, 2), "warmup": False})
    with handled_by(compiler := _Compiler(hardware, 232448)):
        launch.run(launch.config(launch.stock()[0] | candidate))
    return compiler.binary.name, compiler.binary.asm["ttir"], compiler.binary.metadata.maxnreg


def cluster_sizes(hardware, in_place):
    """Returns the `num_ctas` that `code` tries for a matmul under `space: auto`, and whether a check may allow two."""
    matmul = load_object(Path(__file__).parents[3] / "jobs", "kernels.py:matmul_kernel")
    a, b, c = (torch.empty(64, 64, dtype=torch.float16) for _ in range(3))
    launch = Launch(matmul, (a, b, a if in_place else c, 64, 64, 64), {"grid": (1,), "warmup": False})
    auto = {"auto": True, "knobs": {}, "configs": [], "constraints": []}
    entry = {"space": auto, "constants": None, "buckets": {}, "code": True}
    space = _kernel_space(entry, [launch], launch.stock(), {}, Site(hardware, Path(), Path()))
    return space["code"].get("num_ctas"), Hazards(launch).why_unsafe({"num_ctas": 2}) is None
