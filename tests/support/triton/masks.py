"""Captures, without a new process, a launch whose boolean output already holds the right answer."""

import os

import torch
import tricky
import triton
import triton.language as tl

from farm.runtime.capture.recorder import LaunchRecorder, RecordingHandler
from farm.runtime.capture.session import CAPTURE_VARIABLE, CaptureSession, CaptureSettings
from farm.runtime.triton.intercept import LaunchHandler, handled_by
from farm.runtime.triton.launch import Launch
from farm.runtime.triton.signatures import launch_digest


@triton.autotune(tricky.modes(0, 1, 3), key=["N"])
@triton.jit
def positive(x, flags, N, MODE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(flags + at, tl.load(x + at, at < N) > 0, at < N - (MODE == 3))


def capture(out):
    """Returns the digest of the launch's signature."""
    session = CaptureSession(out)
    recorder = LaunchRecorder(CaptureSettings.parse(os.environ.pop(CAPTURE_VARIABLE)))
    x = torch.arange(100.0) - 10
    with handled_by(RecordingHandler(recorder, LaunchHandler())):
        positive[tricky.blocks(100)](x, x > 0, 100)
    session.finish()
    return launch_digest(Launch(positive, (x, x > 0, 100), {"grid": tricky.blocks(100)}))
