"""Compiles a candidate into the node's Triton cache, with no GPU, no real input and no launch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher, CudaUtils
from triton.runtime.driver import driver
from triton.runtime.errors import OutOfResources

from farm.canonical import Json
from farm.file_locks import locked
from farm.hardware.classes import HardwareClass
from farm.measure.outcomes import BuildError, CandidateError, OutOfResourcesError
from farm.records.types import Candidate
from farm.runtime.triton.intercept import Arguments, Handler, Keywords, handled_by
from farm.runtime.triton.launch import Launch
from farm.tuners.protocol import Site, Task
from farm.tuners.triton.calls import bound_function
from farm.tuners.triton.limits import early_limits
from farm.tuners.triton.saved_launches import stand_in_launch
from farm.tuners.triton.scratch import scratch_path


def build(task: Task, candidate: Candidate, site: Site) -> None:
    if site.hardware.kind != "cuda":
        return
    _once(scratch_path(site, "modules", "driver"), CudaUtils)
    is_our_guess = candidate not in task.stock and bool(task.spaces) and all(space["auto"] for space in task.spaces)
    # Shapes often share a binary: whoever comes second waits, and finds it in the cache.
    with locked(scratch_path(site, "builds", task.workload["family"], candidate), create=True):
        for case in task.cases:
            compiler = _Compiler(site.hardware, case.spec["shared_memory"])
            # The user's code may not work on stand-ins. The timing child then compiles for itself.
            with suppress(Exception), early_limits(case.spec["shared_memory"], registers=is_our_guess):
                _rehearse(case.spec, candidate, site, compiler)
            if compiler.failure:
                raise compiler.failure
            if binary := compiler.binary:
                _once(scratch_path(site, "modules", case.digest), partial(CudaLauncher, binary.src, binary.metadata))


def _once(mark: Path, compile_module: Callable[[], object]) -> None:
    """Triton compiles C modules for its driver and for each launcher at first use, which would keep the GPU waiting."""
    with suppress(Exception):
        mark.touch(exist_ok=False)
        compile_module()


def _rehearse(spec: Json, candidate: Candidate, site: Site, compiler: "_Compiler") -> None:
    if "host" in spec:
        function = bound_function(spec["function"], spec, site, device="meta")
        with handled_by(compiler):
            function(config=dict(candidate))
    elif spec["sample"]:
        launch = stand_in_launch(spec, site.root)
        config = launch.config(candidate)
        with handled_by(compiler):
            if launch.autotuned:
                launch.run(config)
            else:
                compiler.jit(launch.kernel, launch.args, launch.kwargs | candidate)


class _Compiler(Handler):
    def __init__(self, hardware: HardwareClass, shared_memory: int) -> None:
        self._hardware, self._shared_memory = hardware, shared_memory
        self.failure: CandidateError | None = None
        self.binary: Any = None

    def autotuned(self, kernel: Any, args: Arguments, kwargs: Keywords) -> None:
        """One that a host-side function launches along the way, and that tunes itself."""

    def jit(self, kernel: Any, args: Arguments, kwargs: Keywords) -> Any:
        name = Launch(kernel, args, kwargs).function.__name__
        try:
            with _offline(self._hardware):
                binary = kernel.farm_run(kernel, *args, **kwargs | {"warmup": True})
            if binary.metadata.shared > self._shared_memory:
                raise OutOfResources(binary.metadata.shared, self._shared_memory, "shared memory")
        except OutOfResources as error:
            self.failure = OutOfResourcesError(f"{name}: {error}")
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__:  # Triton wraps an error once for each jit function that it passes through
                cause = cause.__cause__
            self.failure = BuildError(f"{name}: {type(cause).__name__}: {str(cause)[-1500:]}")
        if self.failure:
            raise self.failure
        self.binary = binary
        return binary


class _OfflineDriver:
    def __init__(self, hardware: HardwareClass) -> None:
        self._target = GPUTarget("cuda", 10 * hardware.capability[0] + hardware.capability[1], 32)

    def get_current_device(self) -> str:
        return f"offline sm_{self._target.arch}"  # a kernel keeps what it compiled by device

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return self._target


@contextmanager
def _offline(hardware: HardwareClass) -> Iterator[None]:
    real = driver._active  # the public `active` would start CUDA
    driver.set_active(_OfflineDriver(hardware))
    try:
        yield
    finally:
        driver.set_active(real)
