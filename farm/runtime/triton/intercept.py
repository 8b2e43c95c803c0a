"""Routes every Triton launch in this process through a handler."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from farm.runtime.imports import when_imported

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class Handler:
    """Stock behaviour. `kernel.farm_run` is the `run` that was replaced; keywords include `grid` and `warmup`."""

    def autotuned(self, kernel: Any, args: Arguments, kwargs: Keywords) -> Any:
        if "farm_has_benchmark" not in kernel.__dict__:
            kernel.farm_has_benchmark = supply_benchmark(kernel)
        return kernel.farm_run(kernel, *args, **kwargs)

    def jit(self, kernel: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Every jit launch, those below an autotuner too, once `intercept_jit` has been called."""
        return kernel.farm_run(kernel, *args, **kwargs)

    def traced(self, launch: Any, dynamic: bool) -> Keywords | None:
        """The flat config for a launch that torch.compile is tracing, or None to leave the choice to it."""
        return None


_handler = Handler()


def set_handler(handler: Handler) -> None:
    global _handler
    _handler = handler


def current_handler() -> Handler:
    return _handler


@contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    intercept_autotuners()
    intercept_jit()
    previous = _handler
    set_handler(handler)
    try:
        yield
    finally:
        set_handler(previous)


@cache
def intercept_autotuners() -> None:
    pending = [Autotuner]
    while pending:
        _intercept_autotuner(pending[0])
        pending += pending.pop(0).__subclasses__()
    Autotuner.__init_subclass__ = classmethod(lambda subclass, **_: _intercept_autotuner(subclass))


@cache
def intercept_jit() -> None:
    _intercept_jit(JITFunction)
    when_imported("triton.runtime.interpreter", lambda module: _intercept_jit(module.InterpretedFunction))


def _intercept_autotuner(kind: type[Any]) -> None:
    stock = vars(kind).get("run")
    # A subclass that hands over to its parent is caught there, with the arguments that it has prepared.
    names = getattr(getattr(stock, "__code__", None), "co_names", ())
    if stock is None or (kind is not Autotuner and ("super" in names or "Autotuner" in names or "fn" not in names)):
        return

    @wraps(stock)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.farm_run is not stock:
            return stock(self, *args, **kwargs)
        return _handler.autotuned(self, args, kwargs)

    kind.run, kind.farm_run = _untraced(run), staticmethod(stock)


def _intercept_jit(kind: type[Any]) -> None:
    @wraps(kind.run)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _handler.jit(self, args, kwargs)

    kind.run, kind.farm_run = _untraced(run), staticmethod(kind.run)


def _untraced(run: Any) -> Any:
    """Where torch.compile falls back on running a launch, it must not trace the handler.

    This is `torch.compiler.disable` without its import, and without its cost at each call.
    """

    def skip(_: Any) -> None:
        # Dynamo imports Triton, so its own modules may be half loaded now.
        from torch._C._dynamo import eval_frame

        never = eval_frame._FrameAction.SKIP
        eval_frame.set_code_exec_strategy(run.__code__, eval_frame._FrameExecStrategy(never, never))

    run._torchdynamo_disable = True
    when_imported("torch._dynamo", skip)
    return run


def supply_benchmark(kernel: Any) -> bool:
    """With no GPU Triton cannot autotune at all. Its times would mean nothing there, so the first config runs."""
    try:
        return bool(kernel.do_bench)
    except RuntimeError:
        kernel.do_bench = lambda call, quantiles: [0.0] * len(quantiles)
        return True
