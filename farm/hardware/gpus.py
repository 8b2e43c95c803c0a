"""The CUDA devices that this process may use."""

import ctypes
import json
import os
import subprocess
import sys
import uuid
from dataclasses import dataclass
from typing import Any

from farm.hardware.classes import HardwareClass, cuda_class

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


@dataclass(frozen=True)
class Gpu:
    hardware: HardwareClass
    uuid: str
    visible_as: str  # the value of CUDA_VISIBLE_DEVICES that selects it alone


def visible_gpus() -> list[Gpu]:
    """Asks the driver in another process: one that has initialised CUDA can no longer fork."""
    if _driver() is None:
        return []
    listing = subprocess.run(
        [sys.executable, "-c", "from farm.hardware.gpus import _print_devices; _print_devices()"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        check=True,
        timeout=120,
    )
    devices = json.loads(listing.stdout)
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    selectors = chosen.split(",") if chosen else map(str, range(len(devices)))
    return [
        Gpu(cuda_class(name, (major, minor)), identity, selector.strip())
        for (name, major, minor, identity), selector in zip(devices, selectors, strict=False)
    ]


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def _print_devices() -> None:
    driver, count = _driver(), ctypes.c_int()
    if driver is None or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        print("[]")
    else:
        print(json.dumps([_describe(driver, ordinal) for ordinal in range(count.value)]))


def _describe(driver: ctypes.CDLL, ordinal: int) -> list[Any]:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    driver.cuDeviceGet(ctypes.byref(device), ordinal)
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceGetUuid_v2(identity, device)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    return [name.value.decode(), major.value, minor.value, f"GPU-{uuid.UUID(bytes=identity.raw)}"]
