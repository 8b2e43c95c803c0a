"""Compiles each kernel of a program: with its winner, with the default schedule, or not at all."""

import warnings
from collections.abc import Mapping

from farm.compiler.executor.executor import Executor
from farm.compiler.executor.kernels import compile_kernel, is_buildable
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.program import Program
from farm.compiler.graph.sizes import Size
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
    do kernels that PyTorch ran faster in tuning, and those that it is known to run faster untuned. So does a kernel
    that has no form for run-time sizes.
    """
    if hardware.kind == "cpu":
        share_torch_threads(hardware.threads)
    compiled = {}
    for key, kernel in {kernel.key: kernel for kernel in program.kernels if not kernel.is_lookup}.items():
        tuned = hits.get(key)
        pytorch_wins = tuned.pytorch_wins if tuned else _is_slow_untuned(kernel, hardware.kind)
        if (pytorch_wins and options.keep_pytorch) or not is_buildable(kernel, hardware):
            continue
        try:
            compiled[key] = compile_kernel(kernel, tuned.candidate if tuned else None, hardware, options.opt_level)
        except Exception as error:  # TVM has no one type for what it cannot schedule or build
            message = f"TVM cannot build {kernel.name} {list(kernel.output.shape)} ({str(error).strip()[-300:]})"
            if options.strict:
                raise MissError(message) from error
            warnings.warn(f"{message}; PyTorch runs it", FallbackWarning, stacklevel=2)
    return Executor(program, compiled, hardware.threads, options.cuda_graphs)


def _is_slow_untuned(kernel: FusedKernel, device: str) -> bool:
    """Says whether it is a product on a GPU, or on a CPU, reduces rows of a run-time length, which takes no vectors."""
    if device == "cuda":
        return kernel.is_product
    return any(node.kind == "row" and isinstance(node.args[0].shape[-1], Size) for node in kernel.nodes)
