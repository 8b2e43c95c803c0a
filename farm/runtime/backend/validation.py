"""Compares a compiled graph with PyTorch, in its results and its speed."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from farm.compiler.executor.executor import Executor
from farm.compiler.graph.nodes import UntraceableError
from farm.compiler.graph.program import may_split_float32
from farm.compiler.graph.trace import GraphRunner, Traced
from farm.measure.interleaved import Timings, time_interleaved
from farm.runtime.backend.dispatch import report_fallback
from farm.runtime.backend.guided_rounding import Guide, guide_for
from farm.runtime.backend.probes import asserted_inputs, asserted_results, probe_inputs
from farm.runtime.backend.rounding import NoisyRuns, typical_magnitude
from farm.runtime.backend.user_operators import RecordedRun, user_calls
from farm.runtime.timing.timer import start_up

_MIN_ROUNDS, _MAX_ROUNDS, _ENOUGH_SECONDS = 3, 7, 0.5
_GPU_WARM_UPS, _DOUBTFUL_SECONDS = 4, 2
_TOLERANCE, _COARSE_TOLERANCE = 2e-3, 0.05  # enough for a deep model. The second is for narrow floats and TF32.
_NOISY_RUNS = 16
# A quantised graph's output may be off by this many times what noise moves it: on average, and at most.
_MEAN_REACH, _PEAK_REACH = 1.5, 2


def traced_disagreement(runner: GraphRunner, traced: Traced, recorded: RecordedRun | None = None) -> str | None:
    """Returns the `disagreement` of a runner with the graph that it was compiled from.

    A user's operators are not called: their results come from the `recorded` run. Without one, the graph is run once.
    """
    eager, inputs = traced.eager, traced.inputs
    fixed = [is_weight or not torch.is_tensor(x) for is_weight, x in zip(traced.weights, inputs, strict=True)]
    gpus = list({x.device for x in _examples(traced) if x.is_cuda})
    calls = user_calls(traced.module)
    if gpus:
        fixed = [a or b for a, b in zip(fixed, asserted_inputs(traced.module, calls), strict=True)]
    guide = guide_for(runner, traced.module, _tolerance) if isinstance(runner, Executor) else None
    if calls:
        recorded = recorded or torch.random.fork_rng(gpus)(RecordedRun)(traced.module, inputs)
        asserted = asserted_results(traced.module, calls) if gpus else set()
        pairs = zip(recorded.results, recorded.result_operators, strict=True)
        fixed += [not torch.is_tensor(x) or (operator, x.dtype) in asserted for x, operator in pairs]
        inputs, guide = [*inputs, *recorded.results], guide and _replayed_guide(guide, recorded)
        runner, eager = recorded.replayed(runner), recorded.replayed(lambda args: traced.module(*args))
    if traced.is_random:  # each run then draws the numbers that the real call will
        runner, eager = (torch.random.fork_rng(gpus)(each) for each in (runner, eager))
    return disagreement(runner, eager, inputs, fixed, guide)


def _replayed_guide(guide: Guide, recorded: RecordedRun) -> Guide:
    return lambda values: recorded.replayed(recorded.replayed(lambda args: [guide(args)])(values)[0])


def checked_in_first_call(executor: GraphRunner, traced: Traced, on_pass: Callable[[], None]) -> GraphRunner:
    """Returns the runner of a graph that calls a user's operators, which must run only once in each call.

    PyTorch runs its first call, which the executor is then compared with. If they disagree, PyTorch runs the rest too.
    """
    traced = replace(traced, inputs=[])
    chosen: list[GraphRunner] = []

    def run(args: Sequence[Any]) -> Sequence[Any]:
        if chosen:
            return chosen[0](args)
        with _disable_current_modes(), start_up():
            recorded = RecordedRun(traced.module, args)
            try:
                require_agreement(executor, replace(traced, inputs=list(args)), recorded)
            except UntraceableError as error:
                chosen.append(traced.eager)
                report_fallback(error)
            else:
                chosen.append(executor)
                on_pass()
        return recorded.outputs

    return run


def require_agreement(runner: GraphRunner, traced: Traced, recorded: RecordedRun | None = None) -> None:
    """Raises UntraceableError if there is a `traced_disagreement`."""
    if problem := traced_disagreement(runner, traced, recorded):
        raise UntraceableError(f"its compiled form disagrees with PyTorch ({problem})")


def disagreement(
    runner: GraphRunner,
    eager: GraphRunner,
    inputs: Sequence[torch.Tensor],
    fixed: Sequence[bool],
    guide: Guide | None = None,
) -> str | None:
    """Describes an output in which `runner` differs from `eager` by more than rounding, or returns None.

    They are compared on `inputs`, and again with random values in those that are not `fixed`. That usually takes two
    calls of each. Weights should be fixed, and on a GPU so must the `asserted_inputs`. A quantised graph has a `guide`,
    which gives what runs in place of `eager`.
    """

    def compared(values: Sequence[torch.Tensor], expected: Sequence[Any] | None = None) -> str | None:
        actual, reference = runner(values), guide(values) if guide else eager
        expected = reference(values) if guide or expected is None else expected
        return difference(actual, expected, NoisyRuns(reference, values, fixed))

    if problem := compared(inputs):
        return problem
    for integers in (True, False):
        was_run = False
        for positive in (False, True):
            if (probes := probe_inputs(inputs, fixed, positive=positive, integers=integers)) is None:
                return None
            try:
                expected = eager(probes)
            except (RuntimeError, IndexError, ValueError):  # the graph does not take such values
                continue
            if problem := compared(probes, expected):
                return f"{problem} on random inputs"
            was_run = True
            if all(_shows_something(x) for x in expected if torch.is_tensor(x) and x.is_floating_point()):
                break
        if was_run:
            break
    return None


def _examples(traced: Traced) -> list[torch.Tensor]:
    return [x for node in traced.module.graph.nodes if torch.is_tensor(x := node.meta.get("val"))]


def _shows_something(output: torch.Tensor) -> bool:
    """Says whether the output has finite values other than zero, which the logarithm of a negative input does not."""
    return not output.numel() or typical_magnitude(_comparable(output)) > 0


def difference(actual: Sequence[Any], expected: Sequence[Any], noisy: NoisyRuns) -> str | None:
    """Describes the first output that differs by more than rounding. `noisy` runs PyTorch with other roundings."""
    differing = {}
    for number, (a, b) in enumerate(zip(actual, expected, strict=True)):
        if not torch.is_tensor(b):
            if isinstance(b, int) and a != b:  # a size
                return f"output {number} is {a}, not {b}"
            continue
        if a.shape != b.shape or a.dtype != b.dtype:
            return f"output {number} is {a.dtype} {list(a.shape)}, not {b.dtype} {list(b.shape)}"
        if (output := _Output(a, b)).wrong:
            differing[number] = output
    for seed in range(_NOISY_RUNS):
        if not differing:
            break
        try:
            results = noisy(seed)
        except (RuntimeError, IndexError, ValueError):  # an error has taken a value out of an operator's domain
            continue
        differing = {n: x for n, x in differing.items() if not x.is_explained_by(results[n], noisy.quantizes)}
    return next((f"{x.wrong} of {x.size} elements of output {n} differ" for n, x in differing.items()), None)


class _Output:
    """Holds the elements of one output that lie outside its tolerance. Integers and booleans have none."""

    def __init__(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        self.size = expected.numel()
        actual, self._expected, self._relative = _comparable(actual), _comparable(expected), _relative(expected)
        is_float = self._expected.is_floating_point()
        self._absolute = self._relative * typical_magnitude(self._expected) + 1e-6 if is_float else 0
        self._actual, self._outside = actual, self._differs(actual)
        self._unstable = torch.zeros_like(self._outside)
        self.wrong = int(self._outside.count_nonzero())

    def is_explained_by(self, noisy: torch.Tensor, is_quantized: bool) -> bool:
        """Excuses the elements that noise has moved about as far, and says whether enough are excused by now.

        A few runs do not tip every element that lies at a threshold, so one may be left for every four that they tip.

        In a quantised graph, values that round to a neighbouring integer put every element off by a random amount,
        unless the rounding is guided. So there, the sizes of the errors are compared.
        """
        noisy = _comparable(noisy)
        moved = self._differs(noisy)
        self._unstable |= moved
        if noisy.is_floating_point():
            error, noise = (self._actual - self._expected).abs(), (noisy - self._expected).abs()
            moved = (error <= 2 * noise) | (moved & ~(noisy.isfinite() & self._expected.isfinite()))
        self._outside &= ~moved
        self.wrong = int(self._outside.count_nonzero())
        if is_quantized and noisy.is_floating_point():
            error, noise = self._distances(self._actual), self._distances(noisy).nan_to_num(posinf=0)
            is_near = error.norm() <= _MEAN_REACH * noise.norm() and error.max() <= _PEAK_REACH * noise.max()
            return not self.wrong or bool(is_near)
        return self.wrong <= min(int(self._unstable.count_nonzero()) // 4, self.size // 100)

    def _distances(self, values: torch.Tensor) -> torch.Tensor:
        """Returns each element's error as a multiple of its tolerance. A misplaced NaN is infinitely far off."""
        distances = (values - self._expected).abs() / (self._absolute + self._relative * self._expected.abs())
        return distances.where(distances.isfinite(), torch.where(self._differs(values), math.inf, 0))

    def _differs(self, values: torch.Tensor) -> torch.Tensor:
        if not values.is_floating_point():
            return values != self._expected
        return ~torch.isclose(values, self._expected, self._relative, self._absolute, equal_nan=True)


def _relative(expected: torch.Tensor) -> float:
    """Returns an output's tolerance. Where float32 may be split, PyTorch may itself multiply in TF32 or bfloat16."""
    is_coarse = expected.is_cuda or expected.element_size() < 4 or may_split_float32()
    return _COARSE_TOLERANCE if is_coarse else _TOLERANCE


def _tolerance(expected: torch.Tensor) -> torch.Tensor:
    """Returns how far each finite element of a tensor of floats may be off."""
    values = _comparable(expected)
    return _relative(expected) * (values.abs().nan_to_num(0, 0) + typical_magnitude(values))


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    """Returns complex numbers as pairs of reals, and narrow floats as float32."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def quick_benchmark(
    runners: Sequence[GraphRunner], inputs: Sequence[torch.Tensor], device: torch.device
) -> list[float]:
    """Returns each runner's best time in a few interleaved calls, in microseconds. The first is the compiled one."""

    def sample(runner: GraphRunner) -> float:
        # Eager mode clears some weights' flags on a GPU, and it takes calls to trust those and replay a graph again.
        for _ in range(_GPU_WARM_UPS * (device.type == "cuda")):
            runner(inputs)
        before = _now(device)
        runner(inputs)
        return (_now(device) - before) * 1e6

    def is_enough(timings: Timings) -> bool:
        if device.type == "cuda":  # a loss may mean only that another process had the GPU
            first, *others = map(min, timings.samples.values())
            return first < min(others) or (timings.rounds >= _MIN_ROUNDS and timings.seconds > _DOUBTFUL_SECONDS)
        return timings.rounds >= (_MIN_ROUNDS if timings.seconds > _ENOUGH_SECONDS else _MAX_ROUNDS)

    timers = {str(number): partial(sample, runner) for number, runner in enumerate(runners)}
    return [min(samples) for samples in time_interleaved(timers, until=is_enough).samples.values()]


def _now(device: torch.device) -> float:
    """Returns the time in seconds, once the device has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
