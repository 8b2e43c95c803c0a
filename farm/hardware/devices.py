"""Finds the hardware class of a torch device. Importing this imports no framework."""

from collections.abc import Callable
from typing import Any

from farm.hardware.classes import HardwareClass, cuda_class
from farm.hardware.cpu import cpu_class, serving_threads

DEVICE_TYPES = ("cpu", "cuda")


def device_class(device: Any, threads: Callable[[], int] | None = None) -> HardwareClass:
    """Returns the class of a torch device, or of its name. Its type must be one of `DEVICE_TYPES`.

    A CPU's class includes the threads that kernels run on, which are `serving_threads` unless `threads` is given. That
    is not called for a GPU, so a bad setting of the CPU's threads does not stop a GPU's kernels.
    """
    import torch

    device = torch.device(device)
    if device.type == "cuda":
        return cuda_class(torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device))
    return cpu_class(threads() if threads else serving_threads(torch.get_num_threads()))
