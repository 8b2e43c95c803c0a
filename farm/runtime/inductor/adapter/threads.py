"""Compiles Triton kernels in threads until Inductor's worker processes are up.

Those processes import PyTorch first, which takes about as long as a small model's whole first call, and meanwhile
Inductor compiles one kernel at a time. Threads help because Triton's passes and ptxas run without the GIL.
"""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any
from unittest import mock

from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile, CompiledTritonKernels, get_compile_threads
from torch._inductor.codecache import LambdaFuture, PyCodeCache
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from farm.runtime.inductor.adapter.failures import optional


@contextmanager
def threads_until_workers_are_up() -> Iterator[None]:
    """Patches Inductor's Triton compilation for the length of a `with` block. Raises at once if it cannot."""
    stock, pool = AsyncCompile.triton, AsyncCompile.pool
    if stock.__module__ == __name__:  # a backward graph is being compiled along with its forward graph
        yield
        return
    inspect.signature(CachingAutotuner.precompile).bind(None, warm_cache_only=True)

    def triton(self: AsyncCompile, kernel_name: str, source_code: str, *arguments: Any, **keywords: Any) -> Any:
        as_usual = partial(stock, self, kernel_name, source_code, *arguments, **keywords)
        kernel = None
        with optional("compiling kernels in threads"):
            if _is_waiting_for_workers() and not CompiledTritonKernels.get(source_code):
                kernel = getattr(PyCodeCache.load(source_code), kernel_name)
        if kernel is None:
            return as_usual()
        # Inductor's own path still comes first: it picks the ptxas and libdevice that the kernel was tuned with.
        with mock.patch.object(kernel, "precompile") as deferred:
            outcome = as_usual()
        if not deferred.called:  # the workers have just come up
            return outcome
        compiling = pool().submit(copy_context().run, kernel.precompile, warm_cache_only=True)

        def finish() -> Any:
            compiling.result()
            kernel.precompile(*deferred.call_args.args, **deferred.call_args.kwargs)
            return kernel

        return LambdaFuture(finish)

    with mock.patch.object(AsyncCompile, "triton", triton):
        yield


def _is_waiting_for_workers() -> bool:
    is_serial = get_compile_threads() <= 1 or config.triton.proton_profiling or os.getenv("TRITON_INTERPRET") == "1"
    return not is_serial and not AsyncCompile.use_process_pool()
