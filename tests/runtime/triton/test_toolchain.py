"""Tests which ptxas counts in Triton's toolchain."""

from farm.hardware.classes import cuda_class
from farm.runtime.triton.toolchain import toolchain

H100 = cuda_class("NVIDIA H100 80GB HBM3", (9, 0))


def assembler(path):
    """Writes a script that prints a ptxas version banner, and returns its path."""
    path.parent.mkdir(parents=True)
    path.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 99.1, V99.1.2'\n")
    path.chmod(0o755)
    return str(path)


def test_the_users_assembler_counts_but_not_the_one_that_inductor_names(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_PTXAS_PATH", raising=False)
    usual = toolchain(H100)
    monkeypatch.setenv("TRITON_PTXAS_PATH", assembler(tmp_path / "torch" / "bin" / "ptxas"))
    assert toolchain(H100) == usual
    monkeypatch.setenv("TRITON_PTXAS_PATH", assembler(tmp_path / "cuda" / "bin" / "ptxas"))
    assert toolchain(H100)["ptxas"].startswith("99.1.2")
