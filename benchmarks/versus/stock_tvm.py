"""Runs stock MetaSchedule in a process of its own, as `stock_tvm.py JOB.json`. Only its timeouts are raised."""

import json
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path

import tvm
from tvm.s_tir import meta_schedule as ms


def import_own_intrinsics_only(back_end):
    """Imports one back end's tensor intrinsics without running their package, which imports those of all."""
    package = "tvm.s_tir.tensor_intrin"
    sys.modules[package] = module_from_spec(find_spec(package))
    import_module(f"{package}.{back_end}")


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    initializer = None
    if job["cheap_import"]:
        initializer = partial(import_own_intrinsics_only, "cuda" if job["target"]["kind"] == "cuda" else "x86")
        initializer()
    ms.tune_tir(
        tvm.ir.load_json(job["module"]),
        tvm.target.Target(job["target"]),
        job["work_dir"],
        job["trials"],
        builder=ms.builder.LocalBuilder(max_workers=job["cores"], timeout_sec=600, initializer=initializer),
        runner=ms.runner.LocalRunner(timeout_sec=600),
        num_tuning_cores=job["cores"],
        seed=job["seed"],
    )
