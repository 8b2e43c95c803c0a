"""Checks and times a task's programs."""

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
from farm.tuners.metaschedule.references import make_sample
from farm.tuners.protocol import Bench, Site, Task
from farm.tuners.sources import load_object

Timer = Callable[[], float]

# Microseconds, and a multiple of the best. Beyond both, the check's two runs are a kernel's timing, or its first run.
_SLOW, _HOPELESS = (3_000, 3), (150_000, 10)
_GUARD_BYTES, _GUARD_PATTERN = 4 * ALIGNMENT, 0xA5
_RESOURCE_ERRORS = ("OUT_OF_RESOURCES", "dynamic shared memory size", "out of memory")


class ProgramBench(Bench):
    def __init__(self, task: Task, site: Site) -> None:
        share_torch_threads(site.hardware.threads)
        func = from_definition(task.workload["definition"])
        is_cold = site.hardware.kind == "cuda" or any(case.spec.get("cold") for case in task.cases)
        self.cache = "cold" if is_cold else "warm"
        self.best = math.inf
        self._site = site
        shares: dict[str, tuple[Json, float]] = {}
        for case in task.cases:
            spec, share = shares.get(case.digest, (case.spec, 0.0))
            shares[case.digest] = spec, share + case.weight / task.weight
        self.fixtures = [_Fixture(func, spec, share, site, is_cold) for spec, share in shares.values()]

    def load(self, candidate: Candidate, artifact: Any) -> "_Kernel":
        return _Kernel(BuiltFunction.from_artifact(artifact, self._site.scratch), self)

    def baseline(self) -> tuple[str, Timer] | None:
        # Every case has the same shapes, so one that knows its PyTorch call speaks for all.
        return next(filter(None, (fixture.baseline() for fixture in self.fixtures)), None)


class _Fixture:
    """One case's tensors, which all kernels share."""

    def __init__(self, func: PrimFunc, spec: Json, share: float, site: Site, is_cold: bool) -> None:
        self.share, self.device = share, site.hardware.device
        self._spec, self._site, self._flow = spec, site, (flow := Dataflow(func))
        self._names = [param.name for param in func.params]
        self._sample = sample = make_sample(func, flow, spec, site)
        self._weights = [index for index in layout_free(func) if index not in flow.outputs]
        self._flushed = self._weights if is_cold and self.device == "cpu" else []
        self._expected = {
            index: Expected(value, relative_tolerance(flow, value.dtype, self.device), f"output {self._names[index]}")
            for index, value in sample.expected.items()
        }
        self._outputs = {index: _GuardedOutput(flow.layouts[index], self.device) for index in flow.outputs}
        self.inputs = {index: tensor.clone() for index, tensor in sample.inputs.items() if index not in flow.outputs}
        # TVM reuses temporaries, so a kernel that fails to fill one could pass on what the last one left there.
        # Hence every run but the checked one is on other values.
        self._others = {
            index: tensor.roll(1) if tensor.is_floating_point() else tensor.clone()
            for index, tensor in self.inputs.items()
            if index not in self._weights
        }

    def arguments(self, packed: Tensors, for_timing: bool) -> list[torch.Tensor]:
        outputs = {index: output.tensor for index, output in self._outputs.items()}
        tensors = self.inputs | (self._others if for_timing else {}) | packed | outputs
        return [tensors[index] for index in range(len(tensors))]

    def check(self, main: Callable, packed: Tensors) -> float:
        """Returns how many microseconds a run took."""
        copies = {index: tensor.clone() for index, tensor in packed.items()}
        has_integers = any(not output.tensor.is_floating_point() for output in self._outputs.values())
        try:
            for again in (False, True)[: 1 + has_integers]:
                self._poison(again)
                microseconds = self.run_once(main, self.arguments(packed, for_timing=False))
                for index, output in self._outputs.items():
                    if output.take_overwritten():
                        raise WrongResultError(f"it wrote outside output {self._names[index]}")
                    self._expected[index].require(output.tensor)
        finally:
            harmed = [index for index, tensor in self.inputs.items() if not _same(tensor, self._sample.inputs[index])]
            for index in harmed:
                self.inputs[index].copy_(self._sample.inputs[index])
        harmed += [index for index, tensor in packed.items() if not _same(tensor, copies[index])]
        if harmed:
            raise WrongResultError(f"it changed input {self._names[harmed[0]]}")
        return microseconds

    def run_once(self, main: Callable, arguments: list[torch.Tensor]) -> float:
        self._restore()
        self._synchronize()
        start = time.perf_counter()
        main(*arguments)
        self._synchronize()
        return (time.perf_counter() - start) * 1e6

    def timer(self, call: Callable[[], object], tensors: Tensors) -> Timer:
        flushed = [tensors[index] for index in self._flushed]
        flush = tvm_ffi.get_global_func("cache_flush_cpu_non_first_arg")

        def prepare() -> None:
            self._restore()
            flush(None, *flushed)

        return timer(self.device, call, prepare if flushed or self._flow.in_place else None)

    def baseline(self) -> tuple[str, Timer] | None:
        inputs = {index: tensor.clone() for index, tensor in self._sample.inputs.items()}
        if "operator" in self._spec:
            operator = Operator(**self._spec["operator"])
            arguments = [argument.to(self.device) for argument in pytorch.sample_arguments(operator)]
            name, calls = pytorch.baselines(operator, arguments)
            timers = [timer(self.device, call) for call in calls]
        elif self._spec.get("baseline"):
            place, description = self._spec["baseline"]
            call = load_object(self._site.root, place)(description, list(inputs.values()))
            name, timers = "pytorch", [self.timer(call, inputs)]
        else:
            return None
        timers = [torch.inference_mode()(sample) for sample in timers]
        return name, min(timers, key=lambda sample: min(sample() for _ in range(3))) if timers[1:] else timers[0]

    def _poison(self, again: bool) -> None:
        for index, output in self._outputs.items():
            poison(output.tensor, again)
            if index in self._sample.untouched:
                output.tensor.masked_fill_(self._sample.untouched[index], 0)

    def _restore(self) -> None:
        for index in self._flow.in_place:
            self._outputs[index].tensor.copy_(self._sample.inputs[index])

    def _synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()


class _Kernel:
    def __init__(self, built: BuiltFunction, bench: ProgramBench) -> None:
        self._built, self._bench, self._main = built, bench, built.main
        self._slow_run: float | None = None
        self._packed, self._timers = [], []
        for fixture in bench.fixtures:
            packed = {
                index: packer(fixture.inputs[index], into=poison(packer.layout.empty(fixture.device)))
                for index, packer in built.packers.items()
            }
            arguments = fixture.arguments(packed, for_timing=True)
            self._packed.append(packed)
            self._timers.append(fixture.timer(partial(self._main, *arguments), dict(enumerate(arguments))))

    def check(self) -> None:
        try:
            mean = sum(map(self._check, self._bench.fixtures, self._packed))
        except RuntimeError as error:
            if any(sign in str(error) for sign in _RESOURCE_ERRORS):
                raise OutOfResourcesError(str(error)[:500]) from error
            raise
        self._slow_run = mean if self._exceeds(mean, _SLOW) else None

    def time(self) -> float:
        slow_run, self._slow_run = self._slow_run, None
        pairs = zip(self._bench.fixtures, self._timers, strict=True)
        microseconds = slow_run or sum(fixture.share * sample() for fixture, sample in pairs)
        self._bench.best = min(self._bench.best, microseconds)
        return microseconds

    def _check(self, fixture: _Fixture, packed: Tensors) -> float:
        microseconds = fixture.check(self._main, packed)
        if fixture.device == "cuda" or not self._exceeds(microseconds, _HOPELESS):  # a first launch loads the cubin
            microseconds = min(microseconds, fixture.run_once(self._main, fixture.arguments(packed, for_timing=True)))
        return fixture.share * microseconds

    def _exceeds(self, microseconds: float, limits: tuple[int, int]) -> bool:
        return microseconds > max(limits[0], limits[1] * self._bench.best)


class _GuardedOutput(GuardedBuffer):
    """Holds an output tensor between guard bands."""

    def __init__(self, layout: Layout, device: str) -> None:
        size = math.prod(layout.shape) * layout.dtype.itemsize
        super().__init__(size, _GUARD_BYTES, _GUARD_BYTES, _GUARD_PATTERN, device)
        self.tensor = self.bytes.view(layout.dtype).view(layout.shape)


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Bit for bit, since padding may hold NaN."""
    word = torch.int64 if a.nbytes % 8 == 0 else torch.uint8
    return bool(torch.equal(a.flatten().view(torch.uint8).view(word), b.flatten().view(torch.uint8).view(word)))
