"""Builds a model from its kernels' winners, checks it against eager, and times both."""

from collections.abc import Callable
from typing import Any

import torch

from farm.canonical import digest
from farm.compiler.graph.program import lower
from farm.compiler.graph.trace import GraphRunner, Traced
from farm.measure.outcomes import WrongResultError
from farm.measure.outputs import TF32_EPSILON, Expected, require_checkable
from farm.measure.timers import CpuTimer
from farm.records.types import Candidate
from farm.runtime.backend.assembly import assemble
from farm.runtime.backend.options import Options
from farm.runtime.backend.winners import Tuned, Winners
from farm.tuners.model.loading import load_example
from farm.tuners.protocol import Bench, Site, Task

# Each kernel was checked tightly on its own. Through a whole model, roundings add up.
_ROUNDINGS, _FLOAT32_TOLERANCE = 32, 1e-3


class ModelBench(Bench):
    cache = "cold"  # a model's weights push each other out

    def __init__(self, task: Task, site: Site) -> None:
        spec = task.cases[0].spec
        self._hardware = site.hardware
        self._example = load_example(site.root, spec["model"], spec["shape"], site.hardware.device)
        self._winners = Winners({key: Tuned(*tuned) for key, tuned in spec["winners"].items()})
        outputs = self._example.outputs()
        require_checkable([output.nan_to_num(0, 0, 0) if output.is_floating_point() else output for output in outputs])
        self._expected = [Expected(x, _tolerance(x), f"output {number}") for number, x in enumerate(outputs)]
        self._loaded: dict[str, _Model] = {}
        torch.compiler.reset()

    def load(self, candidate: Candidate, artifact: Any) -> "_Model":
        def compiler(traced: Traced) -> GraphRunner:
            program = lower(traced.module, traced.weights, attention=candidate["attention"])
            return assemble(program, self._winners.look_up(program)[0], self._hardware, Options(strict=True))

        if digest(candidate) not in self._loaded:
            self._loaded[digest(candidate)] = _Model(self, self._example.compiled(compiler))
        return self._loaded[digest(candidate)]

    def baseline(self) -> tuple[str, Callable[[], float]]:
        return "eager", self.timer(None)

    def timer(self, form: Callable[..., Any] | None) -> Callable[[], float]:
        """By the wall clock, on a GPU too: launching kernels is part of a model's latency."""

        def call() -> None:
            self._example.run(form)
            if self._hardware.kind == "cuda":
                torch.cuda.synchronize()

        return CpuTimer(call)

    def check(self, form: Callable[..., Any]) -> None:
        # A CUDA graph takes over on the third call, and that is what will be served.
        for _ in range(4 if self._hardware.kind == "cuda" else 1):
            outputs = self._example.outputs(form)
            if len(outputs) != len(self._expected):
                raise WrongResultError(f"it gives {len(outputs)} tensors, not {len(self._expected)}")
            for expected, output in zip(self._expected, outputs, strict=True):
                expected.require(output)


class _Model:
    def __init__(self, bench: ModelBench, form: Callable[..., Any]) -> None:
        self._bench, self._form, self._timer = bench, form, bench.timer(form)

    def check(self) -> None:
        self._bench.check(self._form)

    def time(self) -> float:
        return self._timer()


def _tolerance(output: torch.Tensor) -> float:
    if not output.is_floating_point():
        return 0.0
    # cuDNN convolves float32 in TF32.
    epsilon = max(torch.finfo(output.dtype).eps, TF32_EPSILON if output.is_cuda else 0)
    return min(0.1, max(_FLOAT32_TOLERANCE, _ROUNDINGS * epsilon))
