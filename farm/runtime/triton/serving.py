"""Finds the pulled winner of each Triton launch, and decides what happens when there is none."""

import warnings
from collections.abc import Callable, Hashable
from functools import cache, cached_property
from typing import Any

from farm.canonical import digest
from farm.errors import FallbackWarning, FarmError, MissError, MissWarning
from farm.hardware.classes import INTERPRETER, HardwareClass
from farm.hardware.devices import device_class
from farm.records.labels import short_shapes
from farm.records.types import Candidate
from farm.runtime.activation import Activation
from farm.runtime.folder import PulledWinner
from farm.runtime.heuristics.pulled import Heuristics
from farm.runtime.timing.timer import note_lookup
from farm.runtime.triton import stock
from farm.runtime.triton.fingerprint import is_triton_function
from farm.runtime.triton.fitting import why_unfit
from farm.runtime.triton.intercept import Arguments, Keywords, LaunchHandler
from farm.runtime.triton.launch import Launch, Launcher, nested_dtypes
from farm.runtime.triton.predictor import predict
from farm.runtime.triton.served_wrappers import ServedWrapper
from farm.runtime.triton.signatures import Signer, launch_digest
from farm.runtime.triton.task_launcher import UNCHECKED, Choice, TaskLauncher
from farm.runtime.triton.toolchain import toolchain
from farm.runtime.triton.winners import TritonWinnerIndex
from farm.runtime.triton.wrappers import keeps_binaries

_Run = Callable[[Arguments, Keywords], Any]  # runs any launch of one task
_WARNINGS_PER_KERNEL = 3
_LONGEST_ARGUMENTS = 160  # characters of a warning


def hardware_of(launch: Launch) -> HardwareClass:
    """Returns the class of the device that the launch runs on."""
    if launch.interpreted:
        return INTERPRETER
    import torch

    return _gpu_classes()[torch.cuda.current_device()]


@cache
def _gpu_classes() -> list[HardwareClass]:
    import torch

    return [device_class(f"cuda:{index}") for index in range(torch.cuda.device_count())]


class _LauncherCache:
    """Holds one kernel's launchers, one for each task.

    `key` runs at every launch, so it must cost less than the key that stock autotuning builds.
    """

    def __init__(self, handler: "TunedLaunchHandler", launch: Launch) -> None:
        self.handler = handler
        self.by_key: dict[Any, _Run] = {}
        self.has_unlisted = False  # whether some task may run a config that the kernel does not list
        self.settled: dict[Hashable, Launcher] = {}  # what runs the launches with each `exact_key`
        self.exact_key = Signer(launch).exact_key
        self._launch = Launch(launch.kernel, (), {})
        self._by_position = [launch.is_part_of_task(name) for name in launch.kernel.arg_names]
        self._by_name = cache(self._launch.is_part_of_task)
        self._has_nested = any(nested_dtypes(value) and not hasattr(value, "dtype") for value in launch.named.values())
        self._mixed_gpus = not launch.interpreted and len(set(_gpu_classes())) > 1

    def key(self, args: Arguments, kwargs: Keywords) -> Any:
        """Returns the values of the arguments that select the task, and the dtypes of the others.

        The last item is the device's class, or False where all GPUs are of one class.
        """
        in_task = self._by_name
        return (
            *[v if counts else getattr(v, "dtype", v is None) for v, counts in zip(args, self._by_position)],  # noqa: B905
            *kwargs,
            *[v if in_task(name) else getattr(v, "dtype", v is None) for name, v in kwargs.items()],
            self._has_nested and nested_dtypes((*args, *kwargs.values())),
            self._mixed_gpus and hardware_of(self._launch),
        )

    def settle(self, launch: Launch, run: Launcher) -> None:
        """Has a plain kernel's launches like this one go straight to `run`, with no look-up of their task.

        An autotuner's heuristics may choose another binary for equal arguments, and that may not fit.
        """
        if not (launch.autotuned or self._mixed_gpus) and (key := self.exact_key(launch.args, launch.kwargs)):
            self.settled[key] = run


class TunedLaunchHandler(LaunchHandler):
    """Runs launches on the winners of a pulled folder.

    A launch with no winner is a miss. It gets a heuristic's prediction, or else follows the activation's `on_miss`
    policy. `record_miss` is called with every such launch, and with one that has to pass over its winner.
    """

    def __init__(self, activation: Activation, record_miss: Callable[[Launch], None] | None = None) -> None:
        self._activation, self._record_miss = activation, record_miss
        self._indexes: dict[HardwareClass, TritonWinnerIndex] = {}
        self._heuristics = Heuristics(activation.folder)
        # The keys of the tasks that have been warned of, by their kernel and class.
        self._reported: dict[tuple[Any, HardwareClass], set[str]] = {}
        self._sections = [section for section in activation.folder.sections() if section.tuner == "triton"]
        definitions = (winner.workload["definition"] for section in self._sections for winner in section.winners)
        # The plain jit kernels that have winners. Other jit launches need no look-up.
        self.jit_names = {item["name"] for item in definitions if item.get("autotuned") is False}

    def autotuned(self, kernel: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Runs a launch through its task's cached launcher. This is the hot path."""
        launchers = kernel.__dict__.get("farm_launchers")
        settled = run = None
        try:
            if launchers.handler is self:
                settled = launchers.settled and launchers.settled.get(launchers.exact_key(args, kwargs))
                run = None if settled else launchers.by_key[launchers.key(args, kwargs)]
        except (AttributeError, KeyError, TypeError):
            pass
        if settled:
            return settled(*args, **kwargs)
        return (run or self._launcher(Launch(kernel, args, kwargs)))(args, kwargs)

    def jit(self, kernel: Any, args: Arguments, kwargs: Keywords) -> Any:
        if kernel.fn.__name__ in self.jit_names:
            return self.autotuned(kernel, args, kwargs)
        return kernel.farm_run(kernel, *args, **kwargs)

    def wrapped(self, wrapper: Any, args: Arguments, kwargs: Keywords) -> Any:
        served = wrapper.__dict__.get("farm_served")
        if served is None or served.handler is not self:
            if self._record_miss or not keeps_binaries(wrapper) or not is_triton_function(getattr(wrapper, "fn", None)):
                return super().wrapped(wrapper, args, kwargs)
            served = wrapper.farm_served = ServedWrapper(self, wrapper)
        return served.launch(args, kwargs)

    def traced(self, launch: Launch, dynamic: bool) -> Candidate | None:
        if not launch.autotuned:
            return None
        choice, listed, why = self._choose(launch, is_traced=True), launch.stock(), None
        # A graph with dynamic sizes will also run on sizes that no widened config was checked on.
        is_checked = bool(choice.checked) and not dynamic and launch_digest(launch) in choice.checked
        for index, candidate in enumerate(choice.candidates):
            if launch.changes(candidate):
                why = why or "it changes a constant or the kernel's code, which torch.compile has already traced"
            elif candidate not in listed and (candidate.get("maxnreg") or candidate.get("num_ctas", 1) > 1):
                why = why or "it sets maxnreg or num_ctas, which torch.compile would drop"
            elif candidate not in listed and (index or not is_checked):
                why = why or (None if dynamic else UNCHECKED)
            elif error := why_unfit(launch, launch.config(candidate)):
                why = why or f"it cannot launch: {error}"
            else:
                if why:
                    self._warn_of_passing_over(launch, f"{why}; using {candidate}")
                return candidate
        if why:
            self._warn_of_passing_over(launch, f"{why}; using {stock.description(launch)}")
        return None

    @cached_property
    def choices_digest(self) -> str | None:
        activation = self._activation
        learned = [each.record for each in self._heuristics.all if each.subject.tuner == "triton" and activation.top_k]
        if not self._sections and not learned:
            return None
        folder = activation.folder
        files = [digest(text.decode()) for name, text in sorted(folder.files.items()) if name.split("/")[1] == "triton"]
        # One cache may serve machines of several classes, and installations of several toolchains.
        here = [[each.name, toolchain(each)] for each in dict.fromkeys(_gpu_classes())]
        pulled = [[section.hardware.name, section.toolchain] for section in self._sections]
        accepted = [each.name for each in folder.accepted]
        return digest([files, learned, pulled, accepted, here, activation.on_miss])

    def _launcher(self, launch: Launch) -> _Run:
        """Returns the launcher of a task, and makes it at the task's first launch."""
        kernel = launch.kernel
        launchers = kernel.__dict__.get("farm_launchers")
        if launchers is None or launchers.handler is not self:
            try:
                launchers = _LauncherCache(self, launch)
            except Exception as error:
                return _stock_after(error, launch)
            kernel.farm_launchers = launchers
        key = launchers.key(launch.args, launch.kwargs)
        try:
            hash(key)
        except TypeError:  # a constexpr such as a list
            key = (launch.key(), key[-1])
        if key not in launchers.by_key:
            launchers.by_key[key] = self._make_launcher(launch)
        return launchers.by_key[key]

    def _make_launcher(self, launch: Launch) -> _Run:
        try:
            choice = self._choose(launch, is_traced=False)
            if choice.candidates:
                listed = launch.stock() if launch.autotuned else []
                launch.kernel.farm_launchers.has_unlisted |= any(each not in listed for each in choice.candidates)
                record = self._record_miss if choice.is_hit else None
                # A miss that is being recorded must pass through `record_and_run` every time.
                settle = launch.kernel.farm_launchers.settle if choice.is_hit or not self._record_miss else None
                run: _Run = TaskLauncher(launch, choice, self._warn_of_passing_over, record, settle).launch
            else:
                run = _stock_run(launch)
        except (FarmError, Warning):
            raise
        except Exception as error:
            return _stock_after(error, launch)
        kernel, record = launch.kernel, self._record_miss
        if choice.is_hit or record is None:
            return run

        def record_and_run(args: Arguments, kwargs: Keywords) -> Any:
            record(Launch(kernel, args, kwargs))
            return run(args, kwargs)

        return record_and_run

    def _choose(self, launch: Launch, is_traced: bool) -> Choice:
        """Returns the task's winner with the best listed config behind it, or else what a miss gets."""
        hardware = hardware_of(launch)
        if hardware not in self._indexes:
            served = self._activation.folder.winners("triton", hardware, toolchain(hardware))
            self._indexes[hardware] = TritonWinnerIndex(served)
        index = self._indexes[hardware]
        exact = index.exact(launch)
        for winner in [exact] if exact else (winner for gap, winner in index.nearest(launch) if gap == 0):
            if launch.admitted([winner.candidate]):
                # A check on an accepted class says nothing of the code that is compiled for this one.
                checked = frozenset(winner.check.get("launches", ()) if index.hardware == hardware else ())
                note_lookup(is_hit=True)
                if launch.already_passes(winner.candidate):
                    return Choice([], is_hit=True)  # the program's own options won, so no launch needs a signature
                return Choice(_with_listed([winner.candidate], [winner], launch), is_hit=True, checked=checked)
        why = "the kernel's pruning rejects the winner for this call" if exact else index.why_missing(launch)
        return self._choose_for_miss(launch, index, why, is_traced)

    def _choose_for_miss(self, launch: Launch, index: TritonWinnerIndex, why: str, is_traced: bool) -> Choice:
        """Returns predicted candidates, the nearest winner's, or none, and warns once.

        Raises MissError instead if the policy is "error" and nothing was predicted.
        """
        top_k, policy = self._activation.top_k, self._activation.on_miss
        predicted, unsure = predict(self._heuristics, launch, hardware_of(launch), top_k, is_traced)
        message = f"no winner for {_describe(launch)}: {why}" + (f"; its heuristic is unsure: {unsure}" * bool(unsure))
        if not predicted and policy == "error":
            if self._record_miss:
                self._record_miss(launch)
            raise MissError(message)
        near = [winner for _, winner in index.nearest(launch)] if predicted or policy == "nearest" else []
        if predicted:
            choice = Choice(_with_listed(predicted, near, launch), contenders=top_k)
            instead = f"{predicted[0]}, which is predicted, not checked in tuning"
        elif (
            winner := next((each for each in near if launch.admitted([each.candidate])), None)
        ) and not launch.changes(winner.candidate):
            choice = Choice(_with_listed([winner.candidate], [winner], launch))
            instead = f"the winner for {winner.workload['shape']}"
        elif winner and (listed := _with_listed([], [winner], launch)):
            # Other constexprs may select code in which the winner's constant is no tile.
            choice, instead = Choice(listed), f"the best listed config for {winner.workload['shape']}"
        else:
            choice, instead = Choice([]), stock.description(launch)
        if choice.candidates and not (launch.autotuned and choice.candidates[0] in launch.stock()):
            instead += ", on the launches where it agrees with the kernel's own choice"
        self._warn_once(launch, f"{message}; using {instead}")
        return choice

    def _warn_of_passing_over(self, launch: Launch, why: str) -> None:
        self._warn_once(launch, f"the winner for {_describe(launch)} is passed over: {why}")

    def _warn_once(self, launch: Launch, message: str) -> None:
        """Warns once of each of a kernel's first few tasks. A constant may make a new task on every call."""
        note_lookup(is_hit=False)
        reported = self._reported.setdefault((launch.function.__code__, hardware_of(launch)), set())
        if len(reported) < _WARNINGS_PER_KERNEL and (key := launch.key()) not in reported:
            reported.add(key)
            if len(reported) == _WARNINGS_PER_KERNEL:
                message += ". Further misses of this kernel get no warning; `farm run --save-misses` records them all"
            warnings.warn(f"farm: {message}", MissWarning, stacklevel=1)


def _with_listed(candidates: list[Candidate], winners: list[PulledWinner], launch: Launch) -> list[Candidate]:
    """Returns the candidates, followed by the best listed config of the first winner that has one for this launch."""
    listed = launch.stock() if launch.autotuned else []
    best = next((winner.best_stock for winner in winners if winner.best_stock in listed), None)
    return [*candidates, best] if best and best not in candidates else candidates


def _describe(launch: Launch) -> str:
    """Names a launch's task. Where its arguments are many, only those that select it are shown, and as many as fit."""
    name, arguments = launch.function.__name__, launch.task_arguments()
    text = ", ".join(f"{key}={value}" for key, value in arguments.items())
    if len(text) > _LONGEST_ARGUMENTS:
        keys = {key: arguments[key] for key in launch.keys if key in arguments}
        selecting = keys or {key: value for key, value in arguments.items() if launch.is_part_of_task(key)}
        text = f"{short_shapes([(name, selecting)], _LONGEST_ARGUMENTS)[0].removesuffix(' ...')} ...".lstrip()
    return f"{name}({text})"


def _stock_run(launch: Launch) -> _Run:
    if not launch.autotuned:
        kernel, jit_run = launch.kernel, launch.kernel.farm_run
        return lambda args, kwargs: jit_run(kernel, *args, **kwargs)
    run = stock.stock_launcher(launch)
    return lambda args, kwargs: run(*args, **kwargs)


def _stock_after(error: Exception, launch: Launch) -> _Run:
    """Warns that a kernel cannot be served, as when Triton's classes have changed, and leaves it to Triton."""
    why = f"{type(error).__name__}: {error}"
    warnings.warn(f"farm: a Triton kernel runs as it would without farm: {why}", FallbackWarning, stacklevel=1)
    kernel = launch.kernel
    run = LaunchHandler().autotuned if launch.autotuned else LaunchHandler().jit
    return lambda args, kwargs: run(kernel, args, kwargs)
