"""Tests that the worker's own process stays free of the frameworks that its children use."""

import subprocess
import sys


def test_the_parent_names_its_childrens_methods_without_importing_a_framework():
    code = "import sys, farm.worker.node; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "farm.worker.child" in modules
    assert not modules & {"torch", "triton", "tvm", "ray"}
