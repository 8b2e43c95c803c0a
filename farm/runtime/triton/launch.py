"""Describes one call of a Triton kernel: which task it belongs to, and how to run it on a given config.

A config is a `triton.Config`, and a candidate is the same as a flat dict of JSON values. The configs that a kernel's
author listed are its own, or stock, configs. Any other is widened.
"""

import copy
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from types import FunctionType
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner, Heuristics

from farm.canonical import Json, canonical, digest
from farm.records.types import Candidate
from farm.runtime.triton.constants import CODE_KEYS, GRID_RULES, ChangedBinary, ConstantChange, StockBinary
from farm.runtime.triton.fingerprint import describe, kernel_fingerprint, kernel_outline, layers, python_function
from farm.runtime.triton.intercept import Arguments, Keywords
from farm.runtime.triton.probes import resets_if_pruned_to_one
from farm.runtime.triton.rewriting import rewritten

Launcher = Callable[..., Any]  # takes a launch's arguments and keywords, and runs it

# The fields of a triton.Config that are not the kernel's own parameters.
OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")
JIT_KNOBS = {"num_warps": 4, "num_stages": 3}  # what is tuned for a plain jit kernel, with Triton's defaults

_OUR_KEYS = frozenset({*GRID_RULES, *CODE_KEYS})


def flatten(config: triton.Config) -> Candidate:
    """Returns a config as a candidate. Trials and winners are stored in this form."""
    described = {name: describe(value) for name, value in config.all_kwargs().items()}
    return {name: canonical(value) if isinstance(value, list) else value for name, value in described.items()}


def workload_key(kernel: str, arguments: Json, autotuned: bool) -> str:
    # Winners are stored under this key: these words and their order must not change.
    return digest(["triton" if autotuned else "triton.jit", kernel, arguments])


def nested_dtypes(value: Any) -> tuple[Any, ...]:
    """Returns the dtypes of the tensors inside a tuple or a tensor descriptor."""
    if isinstance(value, tuple | list):
        return tuple(dtype for item in value for dtype in nested_dtypes(item))
    tensor = value.base if hasattr(value, "block_shape") else value
    return (tensor.dtype,) if hasattr(tensor, "data_ptr") else ()


@cache
def constexprs(function: FunctionType) -> dict[str, Any]:
    """Returns the defaults of a kernel's constexpr parameters, by name; `Parameter.empty` where there is none."""
    parameters = inspect.signature(function).parameters.values()
    return {item.name: item.default for item in parameters if "constexpr" in str(item.annotation)}


@dataclass(frozen=True)
class Launch:
    """Holds one call of an autotuned or a plain jit kernel, with its arguments."""

    kernel: Any  # an Autotuner, or a jit function
    args: Arguments
    kwargs: Keywords  # with `grid` and `warmup`

    @property
    def autotuned(self) -> bool:
        return hasattr(self.kernel, "configs")

    @property
    def interpreted(self) -> bool:
        return type(list(layers(self.kernel))[-1]).__name__ == "InterpretedFunction"

    @property
    def device(self) -> str:
        """Returns the type of the device that the kernel runs on, as torch names it."""
        return "cpu" if self.interpreted else "cuda"

    @property
    def has_tritons_own_run(self) -> bool:
        """Tells whether the autotuner's `run` is Triton's, rather than a subclass's or a library's patch.

        It goes by the code's file, since `functools.wraps` copies the names.
        """
        code = getattr(self.kernel.farm_run, "__code__", None)
        return code is not None and code.co_filename == inspect.getfile(Autotuner)

    @cached_property
    def function(self) -> FunctionType:
        return python_function(self.kernel)

    @property
    def keys(self) -> list[str]:
        """Returns the names in the autotuner's `key`."""
        return list(self.kernel.keys) if self.autotuned else []

    @property
    def named_positionals(self) -> Keywords:
        """Returns the positional arguments by name, as an autotuner keeps them in `nargs`."""
        return dict(zip(self.kernel.arg_names, self.args, strict=False))

    @property
    def named(self) -> Keywords:
        """Returns all of the kernel's arguments by name, without `grid` and `warmup`."""
        passed = self.named_positionals | self.kwargs
        return {name: value for name, value in passed.items() if name not in ("grid", "warmup")}

    def mentions(self, word: str) -> bool:
        """Tells whether the kernel or a callee names something that starts with `word`."""
        return f'"{word}' in kernel_outline(self.function)

    def is_part_of_task(self, name: str) -> bool:
        """Tells whether an argument's value selects the task. Of the others, only the dtype or being None counts."""
        if name in ("grid", "warmup") or (name in JIT_KNOBS and not self.autotuned):
            return False
        return name in self.keys or name in constexprs(self.function) or name not in self.kernel.arg_names

    def task_arguments(self) -> Json:
        """Returns what the arguments contribute to the task's key, which is stored."""
        arguments, defaults = {}, constexprs(self.function)
        for name, value in self.named.items():
            if self.is_part_of_task(name) or value is None or hasattr(value, "data_ptr"):
                arguments[name] = describe(value)
                if name in defaults and name not in self.keys and arguments[name] == describe(defaults[name]):
                    del arguments[name]  # passing a default is the same task as leaving it out
            elif dtypes := nested_dtypes(value):
                arguments[name] = [*map(str, dtypes)]
        return arguments

    def key(self, arguments: Json | None = None) -> str:
        """Returns the task's key. `arguments` replace `task_arguments`, as when sizes are put in buckets."""
        arguments = self.task_arguments() if arguments is None else arguments
        return workload_key(kernel_fingerprint(self.kernel), arguments, self.autotuned)

    def knobs(self) -> set[str]:
        """Returns the names that a config may set."""
        if not self.autotuned:
            return set(JIT_KNOBS)
        derived = {name for layer in layers(self.kernel) if isinstance(layer, Heuristics) for name in layer.values}
        listed = {name for config in self.kernel.configs for name in config.kwargs}
        return listed | ({*self.kernel.arg_names, *OPTIONS} - derived - self.named.keys())

    @cached_property
    def constants(self) -> Keywords:
        """Returns the constexprs that the host code fixes. An autotuner's configs may set those that it leaves out."""
        defaults, named = constexprs(self.function), self.named
        values = {
            name: named.get(name, default) for name, default in defaults.items() if name in named or not self.autotuned
        }
        return {name: value.value if type(value).__name__ == "constexpr" else value for name, value in values.items()}

    def changes(self, candidate: Candidate) -> Candidate:
        """Returns the part of a candidate that no config could express: constants, the grid and the code."""
        return {name: value for name, value in candidate.items() if name in self.constants or name in _OUR_KEYS}

    def without_changes(self, candidate: Candidate) -> Candidate:
        changes = self.changes(candidate)
        return {name: value for name, value in candidate.items() if name not in changes}

    def changed(self, candidate: Candidate) -> "Launch":
        """Returns the launch with the candidate's constants and code, and the grid that goes with them."""
        return Launch(rewritten(self.kernel, candidate), *self._change(candidate)(self.args, self.kwargs))

    @cached_property
    def own_configs(self) -> list[triton.Config]:
        """Returns the configs that stock autotuning would choose from, after pruning.

        A plain jit kernel has one, which holds the options that it was launched with.
        """
        if not self.autotuned:
            return [triton.Config({}, **{name: self.kwargs.get(name) or usual for name, usual in JIT_KNOBS.items()})]
        if len(self.kernel.configs) == 1 or not (self.prunes or self.kernel.perf_model):
            return list(self.kernel.configs)
        return self._pruned(self.kernel.configs, self.kernel.perf_model)

    def stock(self) -> list[Candidate]:
        """Returns `own_configs` as distinct candidates."""
        return list({canonical(flat): flat for flat in map(flatten, self.own_configs)}.values())

    def already_passes(self, candidate: Candidate) -> bool:
        """Tells whether this is a plain kernel's launch, and the program itself passes the candidate's options."""
        return not self.autotuned and candidate.items() <= self.stock()[0].items()

    def admitted(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Returns the candidates that pass the kernel's own pruning, which often encodes what is valid."""
        candidates = list(candidates)
        if not self.prunes:
            return candidates
        by_changes: dict[str, list[Candidate]] = {}
        for candidate in candidates:
            by_changes.setdefault(canonical(self.changes(candidate)), []).append(candidate)
        kept = set()
        for group in by_changes.values():
            changes = self.changes(group[0])
            rests = [self.without_changes(each) for each in group]
            launch = Launch(self.kernel, *self._change(changes)(self.args, self.kwargs)) if changes else self
            kept |= {canonical(rest | changes) for rest in launch._kept(rests)}
        return [candidate for candidate in candidates if canonical(candidate) in kept]

    def _kept(self, candidates: list[Candidate]) -> list[Candidate]:
        configs = [self.config(candidate) for candidate in candidates]
        names = [canonical(flatten(config)) for config in configs]
        kept = set(map(canonical, self.stock()))
        if others := [config for config, name in zip(configs, names, strict=True) if name not in kept]:
            # The kernel's own configs are pruned with them, since a pruning function often keeps an invalid config
            # rather than none.
            kept |= {canonical(flatten(config)) for config in self._pruned([*self.kernel.configs, *others], None)}
        return [candidate for candidate, name in zip(candidates, names, strict=True) if name in kept]

    def config(self, candidate: Candidate) -> triton.Config:
        """Returns the config for a candidate.

        That is the kernel's own object if it has one, so that its `pre_hook` is kept. A widened config takes the
        `pre_hook` of the most similar own config.
        """
        # Integers are compared first: flattening hundreds of configs would take longer than checking the kernel.
        for config in self.own_configs:
            if _has_same_numbers(config, candidate) and flatten(config) == candidate:
                return config
        own = self._flat_configs
        flat, most_similar = max(own, key=lambda pair: (pair[0] == candidate, _similarity(pair[0], candidate)))
        if flat == candidate:
            return most_similar
        # Flattening turned values such as dtypes and jit functions into text. This leads back to the objects.
        originals = {(n, flat[n]): value for flat, config in own for n, value in config.kwargs.items()}
        values = {
            name: originals.get((name, value), value) if isinstance(value, str) else value
            for name, value in candidate.items()
        }
        options = {name: values.pop(name) for name in OPTIONS if name in values and name not in most_similar.kwargs}
        # A config may leave out a knob that has a default. None in a candidate then means that it is left out.
        values = {name: value for name, value in values.items() if value is not None or (name, None) in originals}
        return triton.Config(values, **options, pre_hook=most_similar.pre_hook)

    def pinned(self, config: triton.Config) -> Any:
        """Returns a copy of the autotuner that has only `config`, and so neither looks up nor benchmarks."""
        pinned = self._copy([config])
        pinned.cache, pinned.cache_results = {}, False
        pinned.early_config_prune = pinned.perf_model = None
        pinned._bench = lambda *args, **kwargs: [0.0] * 3  # for a subclass that benchmarks even one config
        return pinned

    def launcher(self, config: triton.Config) -> Launcher:
        """Returns a function that runs any launch of this task on `config`."""
        if changes := self.changes(config.kwargs):
            return self._changing_launcher(config, changes)
        stock_run = self.kernel.farm_run
        kernel = self.kernel
        if not self.autotuned:
            options = {name: getattr(config, name) for name in JIT_KNOBS}
            options |= {"maxnreg": config.maxnreg} if config.maxnreg else {}
            return lambda *args, **kwargs: stock_run(kernel, *args, **kwargs | options)
        if self.has_tritons_own_run and config.pre_hook is None:
            values = config.all_kwargs()

            def run_directly(*args: Any, **kwargs: Any) -> Any:
                """Does only the last step of `Autotuner.run`, which wins back the time spent on finding the winner."""
                kernel.best_config = config
                return kernel.fn.run(*args, **kwargs, **values)

            return run_directly
        pinned = self.pinned(config)

        def run(*args: Any, **kwargs: Any) -> Any:
            kernel.best_config = config
            return stock_run(pinned, *args, **kwargs)

        return run

    def run(self, config: triton.Config) -> Any:
        return self.launcher(config)(*self.args, **self.kwargs)

    @property
    def resets(self) -> bool:
        """Tells whether stock autotuning resets arguments before the first call. It never does before a later one.

        A reset applies `reset_to_zero`, or the autotuner's own `pre_hook`.
        """
        if not self.autotuned or not (self.kernel.reset_to_zero or self.kernel.user_defined_pre_hook):
            return False
        return len(self.own_configs) > 1 or (len(self.kernel.configs) > 1 and resets_if_pruned_to_one())

    def reset(self, config: triton.Config) -> None:
        """Resets the arguments as stock autotuning does before the first call."""
        if self.resets:
            self.kernel.pre_hook(self.named | self.kwargs | config.all_kwargs(), reset_only=True)

    def stock_key(self) -> tuple[Any, ...]:
        """Returns the launch's key in `Autotuner.cache`."""
        named = {name: value for name, value in self.named.items() if name in self.kernel.arg_names}
        dtypes = (str(value.dtype) for value in named.values() if hasattr(value, "dtype"))
        return (*(named[name] for name in self.keys if name in named), *dtypes)

    def meta(self, config: triton.Config) -> Keywords:
        """Returns the argument that a grid function receives under `config`."""
        meta = self.named | (config.all_kwargs() if self.autotuned else {})
        for layer in layers(self.kernel):
            if isinstance(layer, Heuristics):
                for name, rule in layer.values.items():
                    meta[name] = rule(meta)
        return constexprs(self.function) | meta

    def _change(self, candidate: Candidate) -> ConstantChange:
        return ConstantChange(self.changes(candidate), self.constants, self.kernel.arg_names)

    def _changing_launcher(self, config: triton.Config, changes: Candidate) -> Launcher:
        """Returns the launcher of a config that also changes constants or the code."""
        rest = _copied(config)
        rest.kwargs = self.without_changes(config.kwargs)
        kernel, change = self.kernel, self._change(changes)
        launch = Launch(rewritten(kernel, changes), self.args, self.kwargs).launcher(rest)
        unchanged = partial(kernel.fn.run, **rest.all_kwargs()) if self.autotuned else partial(kernel.farm_run, kernel)
        is_autotuned = self.autotuned  # `run` must not hold this launch, and with it the program's tensors

        def run(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("warmup"):
                return unchanged(*args, **kwargs)
            new_args, new_kwargs = change(args, kwargs)
            binary = launch(*new_args, **new_kwargs)
            if is_autotuned:
                kernel.best_config = rest
            return StockBinary(
                lambda: unchanged(*args, **kwargs | {"warmup": True}),
                # Whoever repeats a launch calls its hook too, but with the program's own constants.
                None if config.pre_hook else lambda: ChangedBinary(binary, change.of_grid(args, kwargs)),
            )

        return run

    @property
    def prunes(self) -> bool:
        """Tells whether the kernel has pruning of its own, which may reject a config."""
        if not self.autotuned:
            return False
        return bool(self.kernel.early_config_prune) or type(self.kernel).prune_configs is not Autotuner.prune_configs

    @cached_property
    def _flat_configs(self) -> list[tuple[Candidate, triton.Config]]:
        return [(flatten(config), config) for config in (*self.own_configs, *getattr(self.kernel, "configs", ()))]

    def _pruned(self, configs: list[triton.Config], perf_model: Any) -> list[triton.Config]:
        """Applies the kernel's pruning to `configs`, on copies, so that the real autotuner is unchanged."""
        pruning = self._copy([_copied(config) for config in configs])
        pruning.nargs, pruning.perf_model = self.named_positionals, perf_model
        return list(pruning.prune_configs(dict(self.kwargs)))

    def _copy(self, configs: list[triton.Config]) -> Any:
        kernel = object.__new__(type(self.kernel))  # copy.copy would loop in a subclass that defines __getattr__
        vars(kernel).update(vars(self.kernel), configs=configs)
        return kernel


def _copied(config: triton.Config) -> triton.Config:
    """Copies a config, since pruning functions may edit those that they are given."""
    duplicate = copy.copy(config)
    vars(duplicate).update(vars(config), kwargs=dict(config.kwargs))
    return duplicate


def _has_same_numbers(config: triton.Config, candidate: Candidate) -> bool:
    return all(candidate.get(name) == value for name, value in config.kwargs.items() if type(value) is int)


def _similarity(own: Candidate, candidate: Candidate) -> tuple[int, int]:
    """Counts the knobs that agree on being 1 or not, and then those that are equal.

    A hook most often depends on whether a knob, such as a split, is 1.
    """
    pairs = [(value, candidate.get(name)) for name, value in own.items() if name not in OPTIONS]
    return sum((ours == 1) == (theirs == 1) for ours, theirs in pairs), sum(ours == theirs for ours, theirs in pairs)
