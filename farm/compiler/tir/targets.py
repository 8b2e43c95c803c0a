"""Provides the settings that tuning and deployment must share for a trace to become the same kernel."""

import os
from functools import cache

import torch
import tvm
from tvm.target import Target

from farm.compiler.tir.nvrtc import turn_off_fast_math
from farm.compiler.tir.toolchain import target_config
from farm.errors import InputError
from farm.hardware.classes import HardwareClass
from farm.hardware.cpu import serving_threads
from farm.hardware.cuda_toolkit import use_headers


@cache
def target_for(hardware: HardwareClass) -> Target:
    if hardware.kind == "cuda":
        use_headers()
    return Target(target_config(hardware))


def pass_context(checks_arguments: bool = True) -> tvm.transform.PassContext:
    """Returns the options of TVM's passes for the current target. Use it as `with target, pass_context():`.

    Without `checks_arguments`, the code that checks shapes and dtypes is left out. That saves a third of a build's
    time, and leaves the kernel's own code as it is.
    """
    config = {"tirx.disable_assert": not checks_arguments}
    if Target.current(allow_none=False).kind.name == "cuda":
        turn_off_fast_math()
        # StorageRewrite reuses a shared tile for another dtype, so that tensor-core kernels do not build. The other
        # way to stop it, tirx.merge_static_smem, breaks every reduction across warps.
        config |= {"tirx.disable_storage_rewrite": True, "tirx.use_async_copy": True}
    return tvm.transform.PassContext(config=config)


def runtime_threads() -> int:
    """Returns how many threads this process runs CPU kernels on. That number is part of its hardware class."""
    chosen = os.environ.get("TVM_NUM_THREADS")
    if not chosen:
        return serving_threads(torch.get_num_threads())
    if not chosen.isdigit() or int(chosen) == 0:
        raise InputError(f"TVM_NUM_THREADS should be a positive integer, not {chosen!r}")
    return int(chosen)
