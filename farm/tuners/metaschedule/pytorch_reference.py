"""Computes the right output of an operator or a model's kernel in PyTorch, which shares no code with the compiler."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import torch

from farm.canonical import Json
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.operators import pytorch
from farm.compiler.operators.catalog import Operator
from farm.compiler.tir.checking import Tensors
from farm.measure.outputs import Expected
from farm.runtime.backend.rounding import run_with_noise
from farm.tuners.metaschedule.special_values import LARGE, NOT_FINITE, ZEROS, with_special_values

_NOISY_RUNS = 16


def has_pytorch_form(spec: Json) -> bool:
    """Says whether the case is that of an operator or a model's kernel, and not of a user's own function."""
    return "operator" in spec or "fused_kernel" in spec


class PyTorchReference:
    """Runs the `operator` or the `fused_kernel` of a case's spec in PyTorch, on the inputs of its TVM function."""

    def __init__(self, spec: Json) -> None:
        self._operator = Operator(**spec["operator"]) if "operator" in spec else None
        self._kernel = None if self._operator else FusedKernel.from_description(spec["fused_kernel"])

    def __call__(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """Returns the output. cuDNN is off, since it may use TF32, or a transform that spreads a NaN."""
        with torch.backends.cudnn.flags(enabled=False):
            if self._operator:
                return pytorch.expected_output(self._operator, pytorch.arguments_of(self._operator, inputs))
            return torch.atleast_1d(self.kernel_call(inputs)())

    def kernel_call(self, inputs: Sequence[torch.Tensor]) -> Callable[[], torch.Tensor]:
        """Returns the PyTorch call that the backend runs where it does not use a model's kernel."""
        assert self._kernel
        buffers = {view.node: tensor for view, tensor in zip(self._kernel.inputs, inputs, strict=True)}
        return partial(self._kernel.evaluate, buffers.__getitem__)

    def special_cases(self, inputs: Tensors, weights: Sequence[int]) -> list[tuple[Tensors, torch.Tensor]]:
        """Returns inputs with special values, each with its output.

        One case holds them all, unless that leaves most of the output not finite. Then each kind gets its own.
        """
        if not any(tensor.is_floating_point() for tensor in inputs.values()):
            return []  # an integer operator's ordinary inputs cover its dtypes
        nodes = self._kernel.nodes if self._kernel else ()
        # What a float becomes in an integer that cannot hold it is undefined.
        truncates = any(x.name == "cast" and "int" in str(x.dtype) for x in nodes)

        def case(values: Sequence[float], integers: bool) -> list[tuple[Tensors, torch.Tensor]]:
            special = with_special_values(inputs, values, weights, integers)
            try:
                return [(special, self(list(special.values())))]
            except RuntimeError as error:
                if "ZeroDivisionError" in str(error):
                    return []
                raise

        if truncates:
            return case(ZEROS, True)
        together = case((*NOT_FINITE, *ZEROS, *LARGE), True)
        if together and together[0][1].isfinite().float().mean() >= 0.5 and together[0][1].numel() > 1:
            return together
        return [*case((*LARGE, *ZEROS), True), *(x for value in NOT_FINITE for x in case([value], False))]

    def other_outputs(self, inputs: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
        """Yields outputs that are as right as the first: that of PyTorch's plain kernels, and those of other roundings.

        Its libraries differ in where they give NaN, as in gelu(inf), or an infinite weight times a zero of padding.
        """
        if self._operator:
            return  # it is computed in float64 by the plain kernels, and has no threshold
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), torch.backends.nnpack.flags(enabled=False):
            plain = self(inputs)
        yield plain
        exact = [x.element_size() < 4 for x in inputs]  # the kernel widens these before it computes
        for seed in range(_NOISY_RUNS):
            with contextlib.suppress(RuntimeError):  # an error has made a divisor zero
                yield run_with_noise(lambda moved: [self(moved)], inputs, exact, seed, tf32=False)[0]


class ExpectedFromPyTorch(Expected):
    """Holds PyTorch's output, and also accepts the elements of a kernel's that PyTorch's `other_outputs` explain.

    A kernel may compare a sum with a threshold, or subtract nearly equal terms, and no fixed tolerance covers that.
    Those outputs are computed only once a kernel is outside the tolerance.
    """

    def __init__(
        self, value: torch.Tensor, relative: float, name: str, reference: PyTorchReference, inputs: Tensors
    ) -> None:
        super().__init__(value, relative, name)
        self._reference, self._inputs = reference, list(inputs.values())

    def matches(self, actual: torch.Tensor) -> torch.Tensor:
        right = super().matches(actual)
        if right.all():
            return right
        reach, may_be_nan, unstable = self._spread
        if self._value.is_floating_point():
            right |= ((actual - self._value).abs() <= 2 * reach) | (actual.isnan() & may_be_nan)
            right |= unstable & self._value.isnan()
        else:
            right |= unstable
        # A few runs do not tip every element that lies at a threshold.
        return right | ((~right).sum() <= unstable.sum() // 16)

    @cached_property
    def _spread(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Returns how far the other outputs lie from each element, whether one is NaN, and whether one mismatches."""
        reach = torch.zeros_like(self._value)
        may_be_nan, unstable = (torch.zeros_like(self._value, dtype=torch.bool) for _ in range(2))
        for output in self._reference.other_outputs(self._inputs):
            other = output.to(self._value.dtype)
            unstable |= ~super().matches(other)
            if other.is_floating_point():
                may_be_nan |= other.isnan()
                reach = torch.fmax(reach, (other - self._value).abs())
        return reach, may_be_nan, unstable
