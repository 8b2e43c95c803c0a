"""Builds, checks and times one GEMM, in the code that Inductor generates for it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from farm.measure.outcomes import BuildError, OutOfResourcesError
from farm.measure.outputs import TF32_EPSILON, Expected, poison, require_checkable, tolerance
from farm.measure.timers import timer
from farm.records.types import Candidate
from farm.runtime.inductor.adapter.compiling import gemm_source, load_source
from farm.runtime.inductor.gemms import Gemm
from farm.tuners.inductor.precision import use_tf32
from farm.tuners.protocol import Bench, Site


@contextmanager
def classifying_resource_errors() -> Iterator[None]:
    """Turns an error of Triton's or Inductor's about a lack of resources into OutOfResourcesError."""
    try:
        yield
    except Exception as error:
        if any(sign in str(error).lower() for sign in ("out of resource", "outofresources")):
            raise OutOfResourcesError(str(error)) from error
        raise


def poison_next_allocations(like: Sequence[torch.Tensor]) -> None:
    """Poisons and frees tensors like these, so that the next allocations of their sizes hold poison.

    Generated code allocates its own outputs, and the allocator hands out what was freed last.
    """
    held = [poison(torch.empty_like(tensor)) for tensor in like]
    del held


def build(gemm: Gemm, choice: Candidate, site: Site) -> str:
    """Compiles a GEMM and returns its source. The binaries stay in Triton's cache on this node."""
    use_tf32(gemm.tf32)
    operands = _operands(gemm, lambda count, dtype: torch.empty(count, dtype=dtype, device=site.hardware.device))
    try:
        with classifying_resource_errors(), torch.no_grad():
            return gemm_source(gemm, choice, operands)
    except ValueError as error:
        raise BuildError(str(error)) from None


class GemmBench(Bench):
    """Holds random operands for a GEMM, and their product as computed in a wider dtype."""

    def __init__(self, gemm: Gemm, site: Site) -> None:
        self.gemm, self.device, dtype = gemm, site.hardware.device, getattr(torch, gemm.output_dtype)
        self.cache = "cold" if self.device == "cuda" else "warm"
        generator = torch.Generator(self.device).manual_seed(0)

        def random(count: int, dtype: torch.dtype) -> torch.Tensor:
            # Scaled so that a long sum stays within float16's range. In a scaled_mm, the scales see to that.
            scale = 1 if dtype.itemsize == 1 else gemm.k**-0.25
            return (torch.randn(count, generator=generator, device=self.device) * scale).to(dtype)

        self.operands = _operands(gemm, random)
        for scale in self.operands[2:4] if gemm.scaling else ():
            scale.copy_(scale.abs() / 2 + gemm.k**-0.25)  # one near zero would hide a row's errors
        use_tf32(False)
        self.right_output = _wide_product(gemm, self.operands).to(dtype)
        require_checkable([self.right_output])
        self.expected = Expected(self.right_output, tolerance(dtype, gemm.k, _accumulation_error(gemm)))

    def load(self, candidate: Candidate, artifact: str) -> "GemmKernel":
        with classifying_resource_errors():
            return GemmKernel(self, load_source(artifact))


class GemmKernel:
    """Checks and times one choice of a GEMM."""

    def __init__(self, bench: GemmBench, call: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]) -> None:
        self._bench = bench
        self._run = lambda: call(list(bench.operands))[0]
        self._timer = timer(bench.device, self._run)

    def check(self) -> None:
        use_tf32(self._bench.gemm.tf32)
        poison_next_allocations([self._bench.right_output])
        with classifying_resource_errors():
            self._bench.expected.require(self._run())

    def time(self) -> float:
        use_tf32(self._bench.gemm.tf32)
        return self._timer()


def _wide_product(gemm: Gemm, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    wide = [each.to(torch.float64 if gemm.itemsize >= 4 else torch.float32) for each in operands]
    if gemm.scaling:
        left, right, left_scale, right_scale, *bias = wide
        return sum(bias, left @ right * left_scale * right_scale)
    return getattr(torch, gemm.op)(*wide, **({"alpha": gemm.alpha, "beta": gemm.beta} if gemm.op == "addmm" else {}))


def _accumulation_error(gemm: Gemm) -> float:
    """Returns the relative error that tensor cores add.

    They sum float8 products in about 14 bits, and with fast accumulation they never move that sum to float32.
    """
    if gemm.scaling and gemm.scaling["fast_accum"]:
        return TF32_EPSILON * max(1, gemm.k / 512)
    return TF32_EPSILON * bool(gemm.tf32 or gemm.scaling)


def _operands(gemm: Gemm, storage: Callable[[int, torch.dtype], torch.Tensor]) -> list[torch.Tensor]:
    """Makes a GEMM's operands with their strides, on flat tensors that `storage` returns for a number of elements."""
    operands = []
    for sizes, strides, dtype in zip(gemm.sizes, gemm.strides, gemm.dtypes, strict=True):
        span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        operands.append(storage(span, getattr(torch, dtype)).as_strided(sizes, strides).detach())
    if gemm.op == "addmm" and gemm.strides[0][0] == 0:
        operands[0] = operands[0][0].detach()  # as a layer passes it: cuBLAS has a faster kernel for one row
    return operands
