"""Checks and times the candidates of a TVM function's task."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import tvm_ffi
from tvm.tirx import PrimFunc

from farm.canonical import Json
from farm.compiler.operators import pytorch
from farm.compiler.operators.catalog import Operator
from farm.compiler.tir.build import ALIGNMENT, BuiltFunction, Layout
from farm.compiler.tir.checking import Tensors, relative_tolerance
from farm.compiler.tir.dataflow import Dataflow
from farm.compiler.tir.openmp import share_torch_threads
from farm.compiler.tir.workloads import from_definition, layout_free
from farm.measure.guard_bands import GuardedBuffer
from farm.measure.outcomes import OutOfResourcesError, WrongResultError
from farm.measure.outputs import Expected, poison
from farm.measure.timers import timer
from farm.records.types import Candidate
from farm.tuners.metaschedule.pytorch_reference import ExpectedFromPyTorch, PyTorchReference, has_pytorch_form
from farm.tuners.metaschedule.references import reference_data
from farm.tuners.protocol import Bench, Site, Task

Timer = Callable[[], float]

# A kernel exceeds one of these limits if it takes more than that many microseconds, and that multiple of the best time.
_SLOW = (3_000, 3)  # the time from its check serves as its first sample
_VERY_SLOW = (150_000, 10)  # on a CPU, it is not run again only to time it
_GUARD_BYTES, _GUARD_PATTERN = 4 * ALIGNMENT, 0xA5
_RESOURCE_ERRORS = ("OUT_OF_RESOURCES", "dynamic shared memory size", "out of memory")


class FunctionBench(Bench):
    """Holds the tensors of each of a task's distinct cases, and loads candidates to run on them."""

    def __init__(self, task: Task, site: Site) -> None:
        share_torch_threads(site.hardware.threads)
        func = from_definition(task.workload["definition"])
        is_cold = site.hardware.kind == "cuda" or any(case.spec.get("cold") for case in task.cases)
        self.cache = "cold" if is_cold else "warm"
        self.best = math.inf  # the shortest sample of any candidate so far
        self._site = site
        # Cases with equal digests have the same inputs, so they run once, with the sum of their weights.
        shares: dict[str, tuple[Json, float]] = {}
        for case in task.cases:
            spec, share = shares.get(case.digest, (case.spec, 0.0))
            shares[case.digest] = spec, share + case.weight / task.weight
        self.cases = [_CaseTensors(func, spec, share, site, is_cold) for spec, share in shares.values()]

    def load(self, candidate: Candidate, artifact: Any) -> "_LoadedKernel":
        return _LoadedKernel(BuiltFunction.from_artifact(artifact, self._site.scratch), self)

    def baseline(self) -> tuple[str, Timer] | None:
        # Every case has the same shapes, so the first that has a PyTorch call serves for all.
        return next(filter(None, (case.baseline() for case in self.cases)), None)


class _CaseTensors:
    """Holds one case's inputs and outputs, which all candidates share. `share` is its part of the task's weight."""

    def __init__(self, func: PrimFunc, spec: Json, share: float, site: Site, is_cold: bool) -> None:
        self.share, self.device = share, site.hardware.device
        self._spec = spec
        self._flow = flow = Dataflow(func)
        self._names = [param.name for param in func.params]
        self._reference = reference = reference_data(func, flow, spec, site)
        self._weights = [index for index in layout_free(func) if index not in flow.outputs]
        self._flushed = self._weights if is_cold and self.device == "cpu" else []
        self._pytorch = PyTorchReference(spec) if has_pytorch_form(spec) else None
        self._expected = {n: self._expect(n, value, reference.inputs) for n, value in reference.expected.items()}
        special = self._pytorch.special_cases(reference.inputs, self._weights) if self._pytorch else []
        self._special = [(x, self._expect(flow.outputs[0], value, x, " on special values")) for x, value in special]
        self._outputs = {index: _GuardedOutput(flow.layouts[index], self.device) for index in flow.outputs}
        self.inputs = {index: tensor.clone() for index, tensor in reference.inputs.items() if index not in flow.outputs}
        # TVM reuses temporaries, so a kernel that fails to fill one could pass on what the last one left there.
        # To prevent that, every run but the first checked one is on other values.
        self._timing_inputs = {
            index: tensor.roll(1) if tensor.is_floating_point() else tensor.clone()
            for index, tensor in self.inputs.items()
            if index not in self._weights
        }

    def _expect(self, index: int, value: torch.Tensor, inputs: Tensors, where: str = "") -> Expected:
        relative, name = relative_tolerance(self._flow, value.dtype), f"output {self._names[index]}{where}"
        if self._pytorch:
            return ExpectedFromPyTorch(value, relative, name, self._pytorch, inputs)
        return Expected(value, relative, name)

    def arguments(self, packed: Tensors, for_timing: bool) -> list[torch.Tensor]:
        """Returns a kernel's arguments in order, with its `packed` weights in place of the originals."""
        outputs = {index: output.tensor for index, output in self._outputs.items()}
        tensors = self.inputs | (self._timing_inputs if for_timing else {}) | packed | outputs
        return [tensors[index] for index in range(len(tensors))]

    def check(self, main: Callable, packed: Tensors) -> float:
        """Runs a kernel on poisoned outputs, and returns how many microseconds that took.

        Raises WrongResultError if an output is wrong, or if the kernel wrote outside one or changed an input. Changed
        inputs are restored for the next candidate.
        """
        copies = {index: tensor.clone() for index, tensor in packed.items()}
        has_integers = any(not output.tensor.is_floating_point() for output in self._outputs.values())
        try:
            # The poison may be the right value of an integer, so those are checked again with another.
            for again in (False, True) if has_integers else (False,):
                self._poison(again)
                microseconds = self.run_once(main, self.arguments(packed, for_timing=False))
                self._require(self._expected)
        finally:
            changed = [
                index for index, tensor in self.inputs.items() if not _same_bits(tensor, self._reference.inputs[index])
            ]
            for index in changed:
                self.inputs[index].copy_(self._reference.inputs[index])
        changed += [index for index, tensor in packed.items() if not _same_bits(tensor, copies[index])]
        if changed:
            raise WrongResultError(f"it changed input {self._names[changed[0]]}")
        return microseconds

    def check_special_values(self, main: Callable, packed: Tensors) -> list[float]:
        """Checks a kernel that has passed `check` on special values, and returns the microseconds of each run."""
        times = []
        for inputs, expected in self._special:
            ((index, output),) = self._outputs.items()
            tensors = {n: x.clone() for n, x in inputs.items() if n not in packed} | packed | {index: output.tensor}
            # Where NaN is the right value, it would not show as poison.
            output.tensor.fill_(1)
            times.append(self.run_once(main, [tensors[n] for n in range(len(tensors))]))
            self._require({index: expected})
        return times

    def run_once(self, main: Callable, arguments: list[torch.Tensor]) -> float:
        """Returns the microseconds of one run, by the wall clock."""
        self._restore_in_place()
        self._synchronize()
        start = time.perf_counter()
        main(*arguments)
        self._synchronize()
        return (time.perf_counter() - start) * 1e6

    def timer(self, call: Callable[[], object], tensors: Tensors) -> Timer:
        """Returns a timer that restores in-place outputs and flushes cold weights before each call."""
        flushed = [tensors[index] for index in self._flushed]
        flush = tvm_ffi.get_global_func("cache_flush_cpu_non_first_arg")

        def prepare() -> None:
            self._restore_in_place()
            flush(None, *flushed)

        return timer(self.device, call, prepare if flushed or self._flow.in_place else None)

    def baseline(self) -> tuple[str, Timer] | None:
        """Returns the name and timer of the case's PyTorch call, if it has one. Of several, it takes the fastest."""
        inputs = {index: tensor.clone() for index, tensor in self._reference.inputs.items()}
        if "operator" in self._spec:
            operator = Operator(**self._spec["operator"])
            arguments = [argument.to(self.device) for argument in pytorch.sample_arguments(operator)]
            name, calls = pytorch.baselines(operator, arguments)
            timers = [timer(self.device, call) for call in calls]
        elif self._pytorch:
            call = self._pytorch.kernel_call(list(inputs.values()))
            name, timers = "pytorch", [self.timer(call, inputs)]
        else:
            return None
        timers = [torch.inference_mode()(sample) for sample in timers]
        if len(timers) == 1:
            return name, timers[0]
        return name, min(timers, key=lambda sample: min(sample() for _ in range(3)))

    def _require(self, expected: dict[int, Expected]) -> None:
        for index, output in self._outputs.items():
            if output.take_overwritten():
                raise WrongResultError(f"it wrote outside output {self._names[index]}")
            expected[index].require(output.tensor)

    def _poison(self, again: bool) -> None:
        """Poisons the outputs. Elements that the function never writes get their expected value, which is zero."""
        for index, output in self._outputs.items():
            poison(output.tensor, again)
            if index in self._reference.untouched:
                output.tensor.masked_fill_(self._reference.untouched[index], 0)

    def _restore_in_place(self) -> None:
        for index in self._flow.in_place:
            self._outputs[index].tensor.copy_(self._reference.inputs[index])

    def _synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()


class _LoadedKernel:
    """Checks and times one built candidate on every case, with its own packed weights."""

    def __init__(self, built: BuiltFunction, bench: FunctionBench) -> None:
        self._built, self._bench, self._main = built, bench, built.main
        self._check_time: float | None = None  # of a slow kernel, until `time` has used it
        self._packed, self._timers = [], []
        for case in bench.cases:
            packed = {
                index: packer(case.inputs[index], into=poison(packer.layout.empty(case.device)))
                for index, packer in built.packers.items()
            }
            arguments = case.arguments(packed, for_timing=True)
            self._packed.append(packed)
            self._timers.append(case.timer(partial(self._main, *arguments), dict(enumerate(arguments))))

    def check(self) -> None:
        try:
            mean = sum(map(self._check, self._bench.cases, self._packed))
        except RuntimeError as error:
            if any(sign in str(error) for sign in _RESOURCE_ERRORS):
                raise OutOfResourcesError(str(error)[:500]) from error
            raise
        self._check_time = mean if self._exceeds(mean, _SLOW) else None

    def time(self) -> float:
        check_time, self._check_time = self._check_time, None
        pairs = zip(self._bench.cases, self._timers, strict=True)
        microseconds = check_time or sum(case.share * sample() for case, sample in pairs)
        self._bench.best = min(self._bench.best, microseconds)
        return microseconds

    def _check(self, case: _CaseTensors, packed: Tensors) -> float:
        """Checks one case, and returns its best time multiplied by its share."""
        times = [case.check(self._main, packed), *case.check_special_values(self._main, packed)]
        # A first launch loads the cubin.
        if len(times) == 1 and (case.device == "cuda" or not self._exceeds(times[0], _VERY_SLOW)):
            times.append(case.run_once(self._main, case.arguments(packed, for_timing=True)))
        return case.share * min(times)

    def _exceeds(self, microseconds: float, limits: tuple[int, int]) -> bool:
        return microseconds > max(limits[0], limits[1] * self._bench.best)


class _GuardedOutput(GuardedBuffer):
    """Holds an output tensor between guard bands."""

    def __init__(self, layout: Layout, device: str) -> None:
        size = math.prod(layout.shape) * layout.dtype.itemsize
        super().__init__(size, _GUARD_BYTES, _GUARD_BYTES, _GUARD_PATTERN, device)
        self.tensor = self.bytes.view(layout.dtype).view(layout.shape)


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Compares bit for bit, since the padding of a packed weight may hold NaN."""
    word = torch.int64 if a.nbytes % 8 == 0 else torch.uint8
    return bool(torch.equal(a.flatten().view(torch.uint8).view(word), b.flatten().view(torch.uint8).view(word)))
