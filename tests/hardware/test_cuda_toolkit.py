"""Tests finding CUDA's headers, and what a node that cannot compile for its GPU says."""

import os

import pytest

from farm.hardware import cuda_toolkit, slots
from farm.hardware.classes import parse_class
from farm.hardware.cuda_toolkit import use_headers
from farm.hardware.gpus import Gpu

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
compile_problem = cuda_toolkit.compile_problem.__wrapped__


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Describes a machine with NVRTC 13 and no toolkit. Returns a function that adds headers as NVIDIA's wheels do."""

    def add(*headers):
        for header in headers:
            (file := tmp_path / "nvidia/cu13/include" / header).parent.mkdir(parents=True, exist_ok=True)
            file.touch()

    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path), "CXX": "/bin/sh", "TVM_CUDA_NVRTC_EXTRA_OPTS": "-G"})
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    monkeypatch.setattr(cuda_toolkit, "_SYSTEM_TOOLKIT", tmp_path / "absent")
    monkeypatch.setattr(cuda_toolkit, "_driver_major", lambda: 13)
    monkeypatch.setattr(nvrtc, "nvrtcVersion", lambda: (0, 13, 0))
    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (0, [75, 90, 120]))
    return add


def test_pytorchs_headers_are_not_enough_and_the_remedy_is(install, tmp_path):
    install("cuda_runtime.h")
    assert "pip install 'cuda-toolkit[cudart,cccl,crt]'" in compile_problem((9, 0))
    install("cccl/cuda/std/cstdint", "crt/mma.h")
    assert compile_problem((9, 0)) is None
    for _ in range(2):
        use_headers()
    assert os.environ["CUDA_PATH"] == f"{tmp_path}/nvidia/cu13"
    assert os.environ["TVM_CUDA_NVRTC_EXTRA_OPTS"] == f"-G -I{tmp_path}/nvidia/cu13/include/cccl"


def test_farm_nodes_gives_the_remedy_beside_the_gpu(command, monkeypatch):
    monkeypatch.setattr(slots, "visible_gpus", lambda: [Gpu(parse_class("cuda-gtx-480-sm20"), "GPU-a", "0")])
    problems = {row["hardware"].partition("-")[0]: row["problem"] for row in command("nodes", "--json").json}
    assert problems["cpu"] is None
    assert problems["cuda"].startswith("cannot compile TVM kernels: NVRTC") and "install" in problems["cuda"]


def test_each_other_lack_has_its_remedy(install, monkeypatch):
    install("cuda_runtime.h", "cccl/cuda/std/cstdint", "crt/mma.h")
    assert "sm_70: install a PyTorch that is built for an older CUDA" in compile_problem((7, 0))
    del os.environ["CXX"]
    assert "install g++" in compile_problem((9, 0))
    monkeypatch.setattr(cuda_toolkit, "_driver_major", lambda: 12)
    assert "upgrade the driver" in compile_problem((9, 0))
