"""Predicts the config of a Triton launch that has no winner."""

from itertools import islice

from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources, PTXASError

from farm.hardware.classes import HardwareClass
from farm.records.types import Candidate
from farm.runtime.heuristics.pulled import Heuristics
from farm.runtime.heuristics.subjects import kernel_subject, plain_context
from farm.runtime.triton.fingerprint import kernel_fingerprint
from farm.runtime.triton.intercept import ensure_benchmark
from farm.runtime.triton.launch import Launch
from farm.runtime.triton.toolchain import toolchain

_MAX_CONSIDERED = 10  # further down, a ranking is no longer specific to the heuristic's leaf


def predict(
    heuristics: Heuristics, launch: Launch, hardware: HardwareClass, top_k: int
) -> tuple[Candidate | None, str]:
    """Returns the predicted config and "", or None and why the heuristic is unsure.

    The reason is empty if the kernel has no heuristic. Where benchmarking is safe, the best `top_k` predictions are
    timed and the fastest is returned.
    """
    if not top_k or not heuristics.all:
        return None, ""
    subject = kernel_subject(launch.function.__name__, kernel_fingerprint(launch.kernel), launch.autotuned)
    heuristic, why = heuristics.find(subject, hardware, toolchain(hardware))
    if heuristic is None:
        return None, why
    context = plain_context(launch.task_arguments())
    prediction = heuristic.model.predict(context, len(heuristic.model.configs))
    if prediction.unsure:
        return None, prediction.unsure
    ranked = prediction.configs[: max(top_k, _MAX_CONSIDERED)]
    if launch.autotuned:
        # A tile that the author never listed may have been right only because it divided every training size,
        # or because the campaign's constraints kept it from the sizes at which it is wrong.
        own = launch.stock()
        safe_to_widen = [
            config for config in ranked if prediction.aligned and heuristic.is_within_span(config, context)
        ]
        trusted = [config for config in ranked if config in own or config in safe_to_widen]
        ranked = trusted if safe_to_widen else [config for config in prediction.configs if config in own]
    ranked = launch.admitted(ranked)
    if launch.kwargs.get("grid") is None:  # torch.compile is tracing, so nothing can be tried
        chosen = [config for config in ranked if config not in heuristic.oversized][:1]
    else:
        fitting = (config for config in ranked if _fits(launch, config))
        chosen = list(islice(fitting, top_k if _may_benchmark(launch) else 1))
    if not chosen:
        return None, "none of its choices passes the kernel's pruning and fits the device"
    if len(chosen) == 1:
        return chosen[0], ""
    return min(chosen, key=lambda config: _time(launch, config)), ""


def _fits(launch: Launch, candidate: Candidate) -> bool:
    """Tells whether the candidate compiles and loads on this device. The launch would do both anyway."""
    try:
        binary = launch.launcher(launch.config(candidate))(*launch.args, **launch.kwargs | {"warmup": True})
        if not launch.interpreted:
            binary._init_handles()
    except (OutOfResources, CompilationError, PTXASError):
        return False
    return True


def _may_benchmark(launch: Launch) -> bool:
    """Tells whether stock autotuning would benchmark now. Otherwise the kernel may not be safe to run twice."""
    if not launch.autotuned or launch.kwargs.get("warmup"):
        return False
    return len(launch.own_configs) > 1 and launch.stock_key() not in launch.kernel.cache


def _time(launch: Launch, candidate: Candidate) -> float:
    """Times a candidate with the autotuner's own benchmark, which zeroes and restores what the kernel asks it to."""
    config = launch.config(candidate)
    autotuner = launch.pinned(config)
    ensure_benchmark(autotuner)
    autotuner.nargs = launch.named_positionals
    return float(type(autotuner)._bench(autotuner, *launch.args, config=config, **launch.kwargs)[0])
