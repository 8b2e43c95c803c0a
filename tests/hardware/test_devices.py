import pytest
import torch

from farm.hardware.cpu import cpu_class
from farm.hardware.devices import device_class


def test_a_cpus_class_has_torchs_threads_unless_others_are_given():
    assert device_class("cpu") == cpu_class(torch.get_num_threads())
    assert device_class("cpu", lambda: 7) == cpu_class(7)


def test_a_gpus_class_does_not_ask_for_threads(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA H200")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert device_class("cuda", lambda: pytest.fail("it asked")).name == "cuda-h200-sm90"
