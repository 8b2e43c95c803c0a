"""Compiles each kernel of a program: with its winner, with the default schedule, or not at all."""

import warnings
from collections.abc import Mapping

from farm.compiler.executor.executor import Executor
from farm.compiler.executor.kernels import compile_kernel, is_buildable
from farm.compiler.graph.program import Program
from farm.compiler.tir.openmp import share_torch_threads
from farm.errors import FallbackWarning, MissError
from farm.hardware.classes import HardwareClass
from farm.runtime.backend.options import BackendOptions
from farm.runtime.backend.winners import TimedWinner


def build_executor(
    program: Program, hits: Mapping[str, TimedWinner], hardware: HardwareClass, options: BackendOptions
) -> Executor:
    """Builds a program's kernels and returns its executor. `hits` are their winners, by `FusedKernel.key`.

    Lookups stay with PyTorch, which reads a table in place and raises on an index out of range. With `keep_pytorch`, so
    do kernels that PyTorch ran faster in tuning, and on a GPU, products that have not been tuned. So does a kernel that
    has no form for run-time sizes.
    """
    if hardware.kind == "cpu":
        share_torch_threads(hardware.threads)
    compiled = {}
    for key, kernel in {kernel.key: kernel for kernel in program.kernels if not kernel.is_lookup}.items():
        tuned = hits.get(key)
        pytorch_wins = tuned.pytorch_wins if tuned else hardware.kind == "cuda" and kernel.is_product
        if (pytorch_wins and options.keep_pytorch) or not is_buildable(kernel, hardware.kind):
            continue
        try:
            compiled[key] = compile_kernel(kernel, tuned.candidate if tuned else None, hardware, options.opt_level)
        except Exception as error:  # TVM has no one type for what it cannot schedule or build
            message = f"TVM cannot build {kernel.name} {list(kernel.output.shape)} ({str(error).strip()[-300:]})"
            if options.strict:
                raise MissError(message) from error
            warnings.warn(f"{message}; PyTorch runs it", FallbackWarning, stacklevel=2)
    return Executor(program, compiled, hardware.threads, options.cuda_graphs)
