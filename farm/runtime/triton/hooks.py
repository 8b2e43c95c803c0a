"""Connects Triton to whatever this process was asked to do: serve winners, capture launches, or both."""

import os
from typing import Any

from farm.runtime.activation import Activation, active, on_change
from farm.runtime.capture.session import CAPTURE_VARIABLE, CaptureSettings
from farm.runtime.imports import when_imported
from farm.runtime.triton import torch_compile
from farm.runtime.triton.intercept import (
    Handler,
    intercept_autotuners,
    intercept_jit,
    set_handler,
)
from farm.runtime.triton.serving import Server


def install() -> None:
    intercept_autotuners()
    when_imported("torch._higher_order_ops.triton_kernel_wrap", torch_compile.install)
    on_change(_choose_handler)
    _choose_handler()


def _choose_handler() -> None:
    activation = active()
    capture = CaptureSettings.parse(os.environ[CAPTURE_VARIABLE]) if CAPTURE_VARIABLE in os.environ else None
    set_handler(_handler(activation, capture))


def _handler(activation: Activation | None, capture: CaptureSettings | None) -> Handler:
    if capture is None:
        return _serving(activation, None)
    from farm.runtime.capture.recorder import Recorder, Recording

    recorder = Recorder(capture)
    if capture.misses_only:
        return _serving(activation, recorder.record)
    intercept_jit()
    return Recording(recorder, _serving(activation, None))


def _serving(activation: Activation | None, on_miss: Any) -> Handler:
    if activation is None:
        return Handler()
    server = Server(activation, on_miss)
    if server.jit_names:
        intercept_jit()
    return server
