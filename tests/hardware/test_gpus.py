"""Tests the GPU probe through the real cuda-bindings, against a small C library that stands in for the driver."""

import json
import os
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="this machine has no C compiler")

# It has two MIG instances of one GPU. As in the real driver, only version 2 of the UUID tells them apart.
DRIVER = """
#include <string.h>

int initialised;
int cuInit(unsigned flags) { initialised = 1; return INIT_STATUS; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "NVIDIA A100-SXM4-40GB MIG 1g.5gb"); return 0; }
int cuDeviceGetAttribute(int *out, int which, int device) { *out = which == 75 ? 8 : which == 76 ? 0 : -1; return 0; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 0xff, 16); return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, 0, 16); uuid[15] = 0xa0 + device; return 0; }

#define EXPORT(f) if (!strcmp(name, #f)) *function = f;
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *status) {
    *function = strcmp(name, "cuGetProcAddress") ? 0 : cuGetProcAddress_v2;
#ifndef NO_FUNCTIONS
    EXPORT(cuInit) EXPORT(cuDeviceGetCount) EXPORT(cuDeviceGet) EXPORT(cuDeviceGetName)
    EXPORT(cuDeviceGetAttribute) EXPORT(cuDeviceGetUuid)
    if (*function == cuDeviceGetUuid && version >= 11040) *function = cuDeviceGetUuid_v2;
#endif
    return 0;
}
"""

PROBE = """
import ctypes, json, sys
from farm.hardware.gpus import visible_gpus

print(json.dumps([[gpu.hardware.name, gpu.uuid, gpu.visible_as] for gpu in visible_gpus()]))
assert not ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "initialised").value
assert "cuda.bindings" not in sys.modules
"""


def probe(folder, *defines):
    """Returns the GPUs that a new process finds, and asserts that it neither started CUDA nor imported the binding."""
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    subprocess.run([*compiler, *(f"-D{define}" for define in defines)], input=DRIVER, text=True, check=True)
    environment = os.environ | {
        "LD_LIBRARY_PATH": str(folder),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "CUDA_VISIBLE_DEVICES": "MIG-a, MIG-b",
    }
    return json.loads(subprocess.check_output([sys.executable, "-c", PROBE], env=environment, cwd=folder))


def test_each_mig_instance_has_its_class_and_its_own_uuid(tmp_path):
    assert probe(tmp_path, "INIT_STATUS=0") == [
        ["cuda-a100-sxm4-40gb-mig-1g.5gb-sm80", "GPU-00000000-0000-0000-0000-0000000000a0", "MIG-a"],
        ["cuda-a100-sxm4-40gb-mig-1g.5gb-sm80", "GPU-00000000-0000-0000-0000-0000000000a1", "MIG-b"],
    ]


@pytest.mark.parametrize(
    "defines", [["INIT_STATUS=100"], ["INIT_STATUS=12345"], ["INIT_STATUS=0", "NO_FUNCTIONS"]], ids=str
)
def test_a_driver_that_does_not_start_has_no_gpu(tmp_path, defines):
    assert probe(tmp_path, *defines) == []


def test_a_users_file_called_cuda_hides_no_gpu(tmp_path):
    (tmp_path / "cuda.py").write_text("BLOCK = 128\n")
    assert len(probe(tmp_path, "INIT_STATUS=0")) == 2


def test_a_broken_binding_is_named(tmp_path, capfd):
    (tmp_path / "cuda").mkdir()
    (tmp_path / "cuda" / "__init__.py").write_text("raise ImportError('it is half installed')\n")
    with pytest.raises(subprocess.CalledProcessError):
        probe(tmp_path, "INIT_STATUS=0")
    assert "cannot list this machine's GPUs: ImportError: it is half installed" in capfd.readouterr().err
