"""Tests the CPU and GPU timers."""

import time

import pytest
import torch

from farm.measure.timers import _flush_buffer, timer


def test_every_call_is_prepared_for():
    events = []
    timer("cpu", lambda: events.append("call"), lambda: events.append("prepare"))()
    assert events == ["prepare", "call"] * (len(events) // 2) != []


@pytest.mark.gpu
def test_a_slow_host_is_not_charged_to_the_kernel():
    data = torch.zeros(1024, device="cuda")

    def slow_launch():
        time.sleep(0.002)
        data.add_(1)

    assert timer("cuda", slow_launch)() < 1000


@pytest.mark.gpu
def test_the_first_timing_may_be_in_inference_mode():
    _flush_buffer.cache_clear()
    sample = timer("cuda", torch.ones(1024, device="cuda").sum)
    assert torch.inference_mode()(sample)() > 0
    assert sample() > 0
