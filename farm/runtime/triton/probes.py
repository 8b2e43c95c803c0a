"""Finds out how the installed Triton behaves, where its releases differ."""

from functools import cache
from types import SimpleNamespace

import triton
from triton.runtime.autotuner import Autotuner


@cache
def resets_if_pruned_to_one() -> bool:
    """Tells whether the autotuner still benchmarks, and so resets the arguments, when pruning leaves one config."""
    resets = []
    autotuner = Autotuner(
        SimpleNamespace(fn=lambda: None, run=lambda **_: None),
        arg_names=[],
        configs=[triton.Config({}, num_warps=warps) for warps in (1, 2)],
        key=[],
        reset_to_zero=None,
        restore_value=None,
        pre_hook=lambda *_, **__: resets.append(True),
        prune_configs_by={"early_config_prune": lambda configs, *_, **__: configs[:1]},
        do_bench=lambda call, quantiles: [0.0] * len(quantiles),
    )
    getattr(Autotuner, "farm_run", Autotuner.run)(autotuner)
    return bool(resets)
