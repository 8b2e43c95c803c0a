"""Connects Triton to whatever this process was asked to do: serve winners, capture launches, or both.

farm.runtime.activation names this module in a string, and calls `install` once the program has imported Triton.
"""

import os
from typing import Any

from farm.runtime.activation import CACHE_MODULE, TRACER_MODULE, Activation, active, on_change
from farm.runtime.capture.session import CaptureSettings
from farm.runtime.imports import when_imported
from farm.runtime.timing import TIMING_VARIABLE
from farm.runtime.triton import torch_compile
from farm.runtime.triton.intercept import (
    LaunchHandler,
    current_handler,
    intercept_autotuners,
    intercept_jit,
    set_handler,
)
from farm.runtime.triton.serving import TunedLaunchHandler


def install() -> None:
    intercept_autotuners()
    when_imported(TRACER_MODULE, torch_compile.patch_tracer)
    when_imported(CACHE_MODULE, torch_compile.patch_cache_key)
    on_change(_choose_handler)
    _choose_handler()


def _choose_handler() -> None:
    previous, handler = current_handler(), _handler(active(), CaptureSettings.in_force())
    set_handler(handler)
    if torch_compile.has_traced() and previous.choices_digest != handler.choices_digest:
        import torch

        torch.compiler.reset()  # or compiled functions would keep the old folder's winners


def _handler(activation: Activation | None, capture: CaptureSettings | None) -> LaunchHandler:
    if capture is None:
        return _timed(_serving_handler(activation, None))
    from farm.runtime.capture.recorder import LaunchRecorder, RecordingHandler
    from farm.runtime.capture.untimed import FirstConfigHandler

    recorder = LaunchRecorder(capture)
    if capture.misses_only:
        return _timed(_serving_handler(activation, recorder.record))
    intercept_jit()
    # Recording stays outside the timing, so that it does not count as the kernel's time.
    return RecordingHandler(
        recorder, _timed(_serving_handler(activation, None) if activation else FirstConfigHandler())
    )


def _timed(handler: LaunchHandler) -> LaunchHandler:
    if TIMING_VARIABLE not in os.environ:
        return handler
    from farm.runtime.timing.launches import TimingHandler

    intercept_jit()
    return TimingHandler(handler)


def _serving_handler(activation: Activation | None, record_miss: Any) -> LaunchHandler:
    """Returns the handler that serves the activation's winners, or the stock handler if there is no activation."""
    if activation is None:
        return LaunchHandler()
    handler = TunedLaunchHandler(activation, record_miss)
    if handler.jit_names:
        intercept_jit()
    return handler
