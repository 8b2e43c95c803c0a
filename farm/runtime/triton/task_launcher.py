"""Runs each launch of one task on the best config that is checked on it and can launch."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import triton

from farm.records.types import Candidate
from farm.runtime.triton import stock
from farm.runtime.triton.fitting import prevented_launch
from farm.runtime.triton.intercept import Arguments, Keywords, ensure_benchmark
from farm.runtime.triton.launch import Launch, Launcher
from farm.runtime.triton.own_work import own_work
from farm.runtime.triton.repeating import repeating
from farm.runtime.triton.signatures import Signer, knows_grid, signature_digest

# For each task. A program may pass another scalar, such as a seed, at every launch.
_MAX_CHECKS, _MAX_FAILURES, _MAX_REMEMBERED = 16, 16, 1024

UNCHECKED = "it was not checked on a launch like this one"


@dataclass(frozen=True)
class Choice:
    """Holds the candidates to try for a task, best first. If none may run, stock Triton decides."""

    candidates: list[Candidate]
    is_hit: bool = False  # whether the first is the task's winner
    checked: frozenset[str] = frozenset()  # digests of the signatures that tuning checked the first on
    contenders: int = 1  # how many to time, where stock autotuning would time its own


@dataclass(eq=False)
class _Option:
    """Holds one candidate of a choice, ready to run."""

    candidate: Candidate
    config: triton.Config
    run: Launcher
    is_listed: bool
    checked: frozenset[str]
    failures: int = 0


class TaskLauncher:
    """Runs a task's launches on a choice.

    A listed config runs on any launch, as under stock autotuning. Any other runs only on a launch whose signature it
    was checked on, in tuning or here. `warn` is told once why the first candidate is passed over, and `record` is
    given a launch of each signature for which it is. `settle` is told of each decision that is kept.
    """

    def __init__(
        self,
        launch: Launch,
        choice: Choice,
        warn: Callable[[Launch, str], None],
        record: Callable[[Launch], None] | None,
        settle: Callable[[Launch, Launcher], None] | None = None,
    ) -> None:
        self._kernel, self._contenders = launch.kernel, choice.contenders
        self._warn, self._record, self._settle = warn, record, settle
        listed = launch.stock() if launch.autotuned else []
        self._options = []
        for index, candidate in enumerate(choice.candidates):
            config, checked = launch.config(candidate), frozenset() if index else choice.checked
            self._options.append(_Option(candidate, config, launch.launcher(config), candidate in listed, checked))
        # It imports torch. Here, and not at a later launch, a failure leaves the task to stock Triton.
        from farm.runtime.triton.agreement import why_not_agreeing

        self._sign, self._why_not_agreeing = Signer(launch), why_not_agreeing
        self._always: Launcher | None = None  # set while a listed first option has never failed
        self._by_key: dict[Hashable, Launcher] = {}  # by `Signer.key`
        self._stock: Launcher | None = None
        self._checks = 0
        self._has_run = self._has_warned = False

    def launch(self, args: Arguments, kwargs: Keywords) -> Any:
        """Runs one launch. This is the hot path."""
        run = self._always or self._by_key.get(self._sign.key(args, kwargs))
        if run is None:
            return self._decide(Launch(self._kernel, args, kwargs))
        try:
            return run(*args, **kwargs)
        except Exception as error:
            if run is self._stock or not prevented_launch(error):
                raise
        self._always = None  # Triton compiles another binary for other sizes, and that may need more shared memory
        return self._decide(Launch(self._kernel, args, kwargs))

    def _decide(self, launch: Launch) -> Any:
        """Runs a launch on the first option that may and can run it, and remembers that for its signature."""
        signature, key = self._sign(launch.args, launch.kwargs), self._sign.key(launch.args, launch.kwargs)
        reasons: list[str] = []
        options = self._allowed(launch, signature_digest(signature), reasons)
        is_first = not self._has_run and stock.would_tune(launch)
        if is_first and self._contenders > 1 and len(launch.own_configs) > 1 and not _is_rehearsal(launch):
            timed = sorted(islice(options, self._contenders), key=lambda option: _time(launch, option.config))
            self._options = list(dict.fromkeys([*timed, *self._options]))
            options = iter([*timed, *(each for each in self._options if each.is_listed and each not in timed)])
        for option in options:
            if reasons:
                self._report(launch, reasons[0], option.candidate)
            if is_first:  # programs rely on what stock autotuning does now: it zeroes buffers, and caches a config
                launch.reset(option.config)
            try:
                result = option.run(*launch.args, **launch.kwargs)
            except Exception as error:
                if not prevented_launch(error):
                    raise
                option.failures += 1
                reasons.append(f"it cannot launch: {error}")
                continue
            self._note_success(launch, option)
            has_grid = knows_grid(signature) and not launch.kwargs.get("warmup")
            run = repeating(launch, option.candidate, option.run, result) if has_grid else option.run
            self._remember(launch, key, run, is_best=not reasons)
            return result
        self._report(launch, reasons[0], stock.description(launch))
        self._stock, self._has_run = self._stock or stock.stock_launcher(launch), True
        self._remember(launch, key, self._stock, is_best=False)
        return self._stock(*launch.args, **launch.kwargs)

    def _allowed(self, launch: Launch, digest: str, reasons: list[str]) -> Iterator[_Option]:
        """Yields the options that may run this launch, checking them as needed. Adds to `reasons` for the others."""
        for option in self._options:
            if option.failures >= _MAX_FAILURES:
                reasons.append("it could not launch before")
            elif option.is_listed or digest in option.checked or not (why := self._why_not(launch, option)):
                yield option
            else:
                reasons.append(why)

    def _why_not(self, launch: Launch, option: _Option) -> str | None:
        """Checks an unlisted option on this launch, and says why it may not run there. Returns None if it may."""
        if launch.already_passes(option.candidate):
            return None
        if self._checks == _MAX_CHECKS or _is_rehearsal(launch):
            return UNCHECKED
        listed = next((each.run for each in self._options if each.is_listed), None)
        if not (listed := listed if launch.autotuned else stock.stock_launcher(launch)):
            return f"{UNCHECKED}, and no listed config is known to be right"
        self._checks += 1
        if not launch.admitted([option.candidate]):
            return "the kernel's pruning rejects it for this call"
        with own_work():
            why = self._why_not_agreeing(launch, option.candidate, option.run, listed)
        return why and f"{UNCHECKED}, and does not pass a check now: {why}"

    def _report(self, launch: Launch, why: str, instead: object) -> None:
        if self._record:
            self._record(launch)
        if not self._has_warned:
            self._has_warned = True
            self._warn(launch, f"{why}; using {instead}")

    def _note_success(self, launch: Launch, option: _Option) -> None:
        if option.is_listed and option is self._options[0] and not option.failures:
            self._always = option.run
        if launch.autotuned and not self._has_run:
            listed = (each.config for each in self._options if each.is_listed and not each.failures)
            stock.put_in_cache(launch, next(listed, launch.own_configs[0]))
        self._has_run = True

    def _remember(self, launch: Launch, key: Hashable, run: Launcher, is_best: bool) -> None:
        """Keeps a decision, unless too many are kept, or a later launch like this one could still be checked."""
        if len(self._by_key) < _MAX_REMEMBERED and (is_best or not _is_rehearsal(launch)):
            self._by_key[key] = run
            if self._settle:
                self._settle(launch, run)


def _is_rehearsal(launch: Launch) -> bool:
    """Tells whether the launch runs nothing now: it only compiles, or is being recorded in a CUDA graph."""
    return bool(launch.kwargs.get("warmup")) or stock.is_capturing_graph(launch)


def _time(launch: Launch, config: triton.Config) -> float:
    """Times a config with the autotuner's own benchmark, which zeroes and restores what the kernel asks it to."""
    autotuner = launch.pinned(config)
    ensure_benchmark(autotuner)
    autotuner.nargs = launch.named_positionals
    return float(type(autotuner)._bench(autotuner, *launch.args, config=config, **launch.kwargs)[0])
