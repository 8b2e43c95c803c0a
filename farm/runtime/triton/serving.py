"""Launches each kernel on its pulled winner."""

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
from farm.runtime.triton.intercept import Arguments, Handler, Keywords
from farm.runtime.triton.launch import Launch, nested_dtypes
from farm.runtime.triton.predictor import predict
from farm.runtime.triton.toolchain import toolchain
from farm.runtime.triton.winners import Catalogue

Runner = Callable[..., Any]


def hardware_of(launch: Launch) -> HardwareClass:
    if launch.interpreted:
        return INTERPRETER
    import torch

    return _gpu_classes()[torch.cuda.current_device()]


@cache
def _gpu_classes() -> list[HardwareClass]:
    import torch

    return [device_class(f"cuda:{index}") for index in range(torch.cuda.device_count())]


class _Routes:
    """One kernel's runners, by a key that costs less than the one that stock autotuning builds at each launch."""

    def __init__(self, server: "Server", launch: Launch) -> None:
        self.server = server
        self.runners: dict[Any, Runner | None] = {}
        self._launch = Launch(launch.kernel, (), {})
        self._by_position = [launch.decides_task(name) for name in launch.kernel.arg_names]
        self._by_name = cache(self._launch.decides_task)
        self._nests = any(nested_dtypes(value) and not hasattr(value, "dtype") for value in launch.named.values())
        self._mixed_gpus = not launch.interpreted and len(set(_gpu_classes())) > 1

    def key(self, args: Arguments, kwargs: Keywords) -> Any:
        decides = self._by_name
        return (
            *[v if whole else getattr(v, "dtype", v is None) for v, whole in zip(args, self._by_position)],  # noqa: B905
            *kwargs,
            *[v if decides(name) else getattr(v, "dtype", v is None) for name, v in kwargs.items()],
            self._nests and nested_dtypes((*args, *kwargs.values())),
            self._mixed_gpus and hardware_of(self._launch),
        )


class Server(Handler):
    def __init__(self, activation: Activation, on_miss: Callable[[Launch], None] | None = None) -> None:
        self._activation, self._tell_of_miss = activation, on_miss
        self._catalogues: dict[HardwareClass, Catalogue] = {}
        self._heuristics = Heuristics(activation.folder)
        self._reported: set[tuple[str, HardwareClass]] = set()
        self._left_in_cache: set[tuple[Any, Any]] = set()
        self._missing: set[Runner | None] = {None}
        definitions = (
            winner.workload["definition"] for part in activation.folder.sections() for winner in part.winners
        )
        self.jit_names = {item["name"] for item in definitions if item.get("autotuned") is False}

    def autotuned(self, kernel: Any, args: Arguments, kwargs: Keywords) -> Any:
        runner = self._runner(kernel, args, kwargs)
        return runner(*args, **kwargs) if runner else super().autotuned(kernel, args, kwargs)

    def jit(self, kernel: Any, args: Arguments, kwargs: Keywords) -> Any:
        runner = kernel.fn.__name__ in self.jit_names and self._runner(kernel, args, kwargs)
        return runner(*args, **kwargs) if runner else kernel.farm_run(kernel, *args, **kwargs)

    def traced(self, launch: Launch, dynamic: bool) -> Candidate | None:
        if not launch.autotuned:
            return None
        candidate, winner = self._choose(launch)
        if dynamic and winner and winner.best_stock in launch.stock():
            return winner.best_stock  # the graph will also run on sizes that no widened config was checked on
        return None if dynamic and not winner and candidate not in launch.stock() else candidate

    def _choose(self, launch: Launch) -> tuple[Candidate | None, PulledWinner | None]:
        """What to launch, where None means stock behaviour; and the winner, unless this is a miss."""
        hardware = hardware_of(launch)
        if hardware not in self._catalogues:
            served = self._activation.folder.winners("triton", hardware, toolchain(hardware))
            self._catalogues[hardware] = Catalogue(served)
        catalogue = self._catalogues[hardware]
        if winner := catalogue.exact(launch):
            if launch.admitted([winner.candidate]):
                return winner.candidate, winner
            return self._fallback(launch, catalogue, "the kernel's pruning rejects the winner for this call"), None
        for distance, winner in catalogue.ranked(launch):
            if distance == 0 and launch.admitted([winner.candidate]):
                return winner.candidate, winner
        return self._fallback(launch, catalogue, catalogue.why_missing(launch)), None

    def _fallback(self, launch: Launch, catalogue: Catalogue, why: str) -> Candidate | None:
        arguments = ", ".join(f"{name}={value}" for name, value in launch.task_arguments().items())
        message = f"no winner for {launch.function.__name__}({arguments}): {why}"
        candidate, unsure = predict(self._heuristics, launch, hardware_of(launch), self._activation.top_k)
        message += f"; its heuristic is unsure: {unsure}" if unsure else ""
        if candidate is None and self._activation.on_miss == "error":
            if self._tell_of_miss:
                self._tell_of_miss(launch)
            raise MissError(message)
        instead = "stock autotuning" if launch.autotuned else "its own launch options"
        if candidate is not None:
            instead = f"{candidate}, which is predicted, not checked"
        elif self._activation.on_miss == "nearest":
            for _, winner in catalogue.ranked(launch):
                if launch.admitted([winner.candidate]):
                    candidate, instead = winner.candidate, f"the winner for {winner.workload['shape']}"
                    break
        if (miss := (launch.key(), hardware_of(launch))) not in self._reported:
            self._reported.add(miss)
            warnings.warn(f"farm: {message}; using {instead}", MissWarning, stacklevel=1)
        return candidate

    def _runner(self, kernel: Any, args: Arguments, kwargs: Keywords) -> Runner | None:
        routes = kernel.__dict__.get("farm_routes")
        if routes is None or routes.server is not self:
            routes = kernel.farm_routes = _Routes(self, Launch(kernel, args, kwargs))
        key = routes.key(args, kwargs)
        try:
            runner = routes.runners.get(key, False)
        except TypeError:  # a constexpr that cannot be hashed, such as a list
            key = (Launch(kernel, args, kwargs).key(), key[-1])
            runner = routes.runners.get(key, False)
        if runner is False:
            runner = routes.runners[key] = self._first_runner(Launch(kernel, args, kwargs))
        if self._tell_of_miss and runner in self._missing:
            self._tell_of_miss(Launch(kernel, args, kwargs))
        return runner

    def _first_runner(self, launch: Launch) -> Runner | None:
        candidate, winner = self._choose(launch)
        if candidate is None:
            # The config left for a task with other constexprs was not checked on these. A second reset would be felt.
            if launch.autotuned and (launch.kernel, launch.stock_key()) in self._left_in_cache and not launch.resets:
                self._left_in_cache.remove((launch.kernel, launch.stock_key()))
                launch.kernel.cache.pop(launch.stock_key(), None)
            return self._stock_runner(launch)
        config = launch.config(candidate)
        if launch.autotuned and len(launch.kernel.configs) > 1 and launch.stock_key() not in launch.kernel.cache:
            # Stock autotuning would run now. Programs come to rely on what it leaves: zeroed buffers, a cached config.
            launch.reset(config)
            usable = [flat for flat in (candidate, winner and winner.best_stock) if flat in launch.stock()]
            launch.kernel.cache[launch.stock_key()] = launch.config(usable[0]) if usable else launch.own_configs[0]
            self._left_in_cache.add((launch.kernel, launch.stock_key()))
        runner = launch.runner(config)
        if winner is None:
            self._missing.add(runner)
        return runner

    def _stock_runner(self, launch: Launch) -> Runner | None:
        if not launch.has_tritons_own_run:
            return None
        kernel, stock = launch.kernel, super().autotuned
        runner = launch.cached_runner(lambda *args, **kwargs: stock(kernel, args, kwargs))
        self._missing.add(runner)
        return runner
