"""Lists the CUDA devices that this process may use, without initialising CUDA in it."""

import ctypes
import json
import os
import subprocess
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm.errors import FarmError
from farm.hardware.classes import HardwareClass, cuda_class

_NAME_BYTES = 256


@dataclass(frozen=True)
class Gpu:
    """Identifies one CUDA device, which is a whole GPU or a MIG instance."""

    hardware: HardwareClass
    uuid: str  # the same for every process on the host, and different for each MIG instance
    visible_as: str  # the value of CUDA_VISIBLE_DEVICES that selects it alone


def visible_gpus() -> list[Gpu]:
    """Returns the devices in CUDA's order, or none if there is no driver that works.

    It asks the driver in another process, since the forks of a process that has initialised CUDA cannot use it.
    """
    if not _is_driver_installed():
        return []
    # A user's cuda.py, in the working directory or beside their program, would hide the binding.
    paths = [path for path in sys.path if not (Path(path) / "cuda.py").is_file()]
    listing = subprocess.run(
        [sys.executable, "-P", "-c", "from farm.hardware.gpus import _print_devices; _print_devices()"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    if listing.returncode:
        cause = listing.stderr.strip().splitlines()[-1:] or [f"exit status {listing.returncode}"]
        raise FarmError(f"cannot list this machine's GPUs: {cause[0]}")
    devices = json.loads(listing.stdout)
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    selectors = chosen.split(",") if chosen else map(str, range(len(devices)))
    return [
        Gpu(cuda_class(name, (major, minor)), identity, selector.strip())
        for (name, major, minor, identity), selector in zip(devices, selectors, strict=False)
    ]


def _is_driver_installed() -> bool:
    """Loads the driver's library and calls nothing in it, which spares a machine with no GPU the subprocess."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _print_devices() -> None:
    """Initialises CUDA, and prints each device's description as JSON."""
    from cuda.bindings import driver

    try:
        _checked(driver.cuInit(0))
        count = _checked(driver.cuDeviceGetCount())
    except Exception:  # the binding has errors of its own for a stub library, or a driver that is too old for it
        count = 0
    print(json.dumps([_describe(ordinal) for ordinal in range(count)]))


def _describe(ordinal: int) -> tuple[str, int, int, str]:
    """Returns a device's name, its major and minor compute capability, and its UUID."""
    from cuda.bindings import driver

    device = _checked(driver.cuDeviceGet(ordinal))
    name, _, _ = _checked(driver.cuDeviceGetName(_NAME_BYTES, device)).partition(b"\0")  # it returns the whole buffer
    attributes = driver.CUdevice_attribute
    major = _checked(driver.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
    minor = _checked(driver.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
    # Only version 2 tells MIG instances apart. cuda-bindings 12 has both versions, and 13 gives 2 the plain name.
    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", driver.cuDeviceGetUuid)
    identity = uuid.UUID(bytes=_checked(get_uuid(device)).bytes)
    return name.decode(), major, minor, f"GPU-{identity}"


def _checked(returned: tuple[Any, ...]) -> Any:
    """Takes the (status,) or (status, value) that a driver function returns, and returns the value or raises."""
    status, *values = returned
    if int(status) != 0:
        raise RuntimeError(f"the CUDA driver returned {status!r}")
    return values[0] if values else None
