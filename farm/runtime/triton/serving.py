"""Launches each Triton kernel on its pulled winner, and decides what happens when there is none."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

from farm.errors import MissError, MissWarning
from farm.hardware.classes import INTERPRETER, HardwareClass
from farm.hardware.devices import device_class
from farm.records.types import Candidate
from farm.runtime.activation import Activation
from farm.runtime.folder import PulledWinner
from farm.runtime.heuristics.pulled import Heuristics
from farm.runtime.triton.intercept import Arguments, Keywords, LaunchHandler
from farm.runtime.triton.launch import Launch, Launcher, nested_dtypes
from farm.runtime.triton.predictor import predict
from farm.runtime.triton.toolchain import toolchain
from farm.runtime.triton.winners import TritonWinnerIndex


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
    """Holds one kernel's launchers, one for each task. None stands for stock behaviour.

    `key` runs at every launch, so it must cost less than the key that stock autotuning builds.
    """

    def __init__(self, handler: "TunedLaunchHandler", launch: Launch) -> None:
        self.handler = handler
        self.by_key: dict[Any, Launcher | None] = {}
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


class TunedLaunchHandler(LaunchHandler):
    """Runs launches on the winners of a pulled folder.

    A launch with no winner is a miss. It gets a heuristic's prediction, or else follows the activation's `on_miss`
    policy. `record_miss` is called with every such launch.
    """

    def __init__(self, activation: Activation, record_miss: Callable[[Launch], None] | None = None) -> None:
        self._activation, self._record_miss = activation, record_miss
        self._indexes: dict[HardwareClass, TritonWinnerIndex] = {}
        self._heuristics = Heuristics(activation.folder)
        self._reported: set[tuple[str, HardwareClass]] = set()  # the misses that have been warned of
        self._put_in_stock_cache: set[tuple[Any, Any]] = set()  # (kernel, key) of what we put in `Autotuner.cache`
        self._miss_launchers: set[Launcher | None] = {None}  # those that do not run a winner
        definitions = (
            winner.workload["definition"] for part in activation.folder.sections() for winner in part.winners
        )
        # The plain jit kernels that have winners. Other jit launches need no look-up.
        self.jit_names = {item["name"] for item in definitions if item.get("autotuned") is False}

    def autotuned(self, kernel: Any, args: Arguments, kwargs: Keywords) -> Any:
        launcher = self._launcher(kernel, args, kwargs)
        return launcher(*args, **kwargs) if launcher else super().autotuned(kernel, args, kwargs)

    def jit(self, kernel: Any, args: Arguments, kwargs: Keywords) -> Any:
        launcher = kernel.fn.__name__ in self.jit_names and self._launcher(kernel, args, kwargs)
        return launcher(*args, **kwargs) if launcher else kernel.farm_run(kernel, *args, **kwargs)

    def traced(self, launch: Launch, dynamic: bool) -> Candidate | None:
        if not launch.autotuned:
            return None
        candidate, winner = self._choose(launch)
        if dynamic and winner and winner.best_stock in launch.stock():
            return winner.best_stock  # the graph will also run on sizes that no widened config was checked on
        if dynamic and not winner and candidate not in launch.stock():
            return None
        return candidate

    def _choose(self, launch: Launch) -> tuple[Candidate | None, PulledWinner | None]:
        """Returns the candidate to launch, or None for stock behaviour; and the winner, or None for a miss."""
        hardware = hardware_of(launch)
        if hardware not in self._indexes:
            served = self._activation.folder.winners("triton", hardware, toolchain(hardware))
            self._indexes[hardware] = TritonWinnerIndex(served)
        index = self._indexes[hardware]
        if winner := index.exact(launch):
            if launch.admitted([winner.candidate]):
                return winner.candidate, winner
            return self._fallback(launch, index, "the kernel's pruning rejects the winner for this call"), None
        for distance, winner in index.nearest(launch):
            if distance == 0 and launch.admitted([winner.candidate]):
                return winner.candidate, winner
        return self._fallback(launch, index, index.why_missing(launch)), None

    def _fallback(self, launch: Launch, index: TritonWinnerIndex, why: str) -> Candidate | None:
        """Handles a miss: returns a predicted or the nearest candidate, or None, and warns once.

        Raises MissError instead if the policy is "error" and nothing was predicted.
        """
        arguments = ", ".join(f"{name}={value}" for name, value in launch.task_arguments().items())
        message = f"no winner for {launch.function.__name__}({arguments}): {why}"
        candidate, unsure = predict(self._heuristics, launch, hardware_of(launch), self._activation.top_k)
        message += f"; its heuristic is unsure: {unsure}" if unsure else ""
        if candidate is None and self._activation.on_miss == "error":
            if self._record_miss:
                self._record_miss(launch)
            raise MissError(message)
        instead = "stock autotuning" if launch.autotuned else "its own launch options"
        if candidate is not None:
            instead = f"{candidate}, which is predicted, not checked"
        elif self._activation.on_miss == "nearest":
            for _, winner in index.nearest(launch):
                if launch.admitted([winner.candidate]):
                    candidate, instead = winner.candidate, f"the winner for {winner.workload['shape']}"
                    break
        if (miss := (launch.key(), hardware_of(launch))) not in self._reported:
            self._reported.add(miss)
            warnings.warn(f"farm: {message}; using {instead}", MissWarning, stacklevel=1)
        return candidate

    def _launcher(self, kernel: Any, args: Arguments, kwargs: Keywords) -> Launcher | None:
        """Returns the cached launcher for a launch, or None for stock behaviour. This is the hot path."""
        launchers = kernel.__dict__.get("farm_launchers")
        if launchers is None or launchers.handler is not self:
            launchers = kernel.farm_launchers = _LauncherCache(self, Launch(kernel, args, kwargs))
        key = launchers.key(args, kwargs)
        try:
            launcher = launchers.by_key.get(key, False)
        except TypeError:  # a constexpr that cannot be hashed, such as a list
            key = (Launch(kernel, args, kwargs).key(), key[-1])
            launcher = launchers.by_key.get(key, False)
        if launcher is False:
            launcher = launchers.by_key[key] = self._make_launcher(Launch(kernel, args, kwargs))
        if self._record_miss and launcher in self._miss_launchers:
            self._record_miss(Launch(kernel, args, kwargs))
        return launcher

    def _make_launcher(self, launch: Launch) -> Launcher | None:
        """Chooses a config at a task's first launch, and returns its launcher."""
        candidate, winner = self._choose(launch)
        if candidate is None:
            # Tasks that differ in other constexprs share an entry of the autotuner's cache. A config that we put
            # there for one was not checked on this one, so Triton tunes again, unless that would repeat a reset.
            is_ours = launch.autotuned and (launch.kernel, launch.stock_key()) in self._put_in_stock_cache
            if is_ours and not launch.resets:
                self._put_in_stock_cache.remove((launch.kernel, launch.stock_key()))
                launch.kernel.cache.pop(launch.stock_key(), None)
            return self._stock_launcher(launch)
        config = launch.config(candidate)
        if launch.autotuned and len(launch.kernel.configs) > 1 and launch.stock_key() not in launch.kernel.cache:
            # Stock autotuning would run now. Programs rely on its side effects: zeroed buffers, and a cached config.
            launch.reset(config)
            usable = [flat for flat in (candidate, winner and winner.best_stock) if flat in launch.stock()]
            launch.kernel.cache[launch.stock_key()] = launch.config(usable[0]) if usable else launch.own_configs[0]
            self._put_in_stock_cache.add((launch.kernel, launch.stock_key()))
        launcher = launch.launcher(config)
        if winner is None:
            self._miss_launchers.add(launcher)
        return launcher

    def _stock_launcher(self, launch: Launch) -> Launcher | None:
        """Returns a faster equivalent of stock autotuning, or None if the autotuner has another `run`."""
        if not launch.has_tritons_own_run:
            return None
        kernel, stock = launch.kernel, super().autotuned
        launcher = launch.cached_launcher(lambda *args, **kwargs: stock(kernel, args, kwargs))
        self._miss_launchers.add(launcher)
        return launcher
