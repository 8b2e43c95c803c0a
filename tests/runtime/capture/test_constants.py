"""Tests that a new process finds the operators that a captured graph names."""

import subprocess
import sys

import pytest


@pytest.mark.slow
def test_an_optimizers_operator_is_found_before_inductor_has_been_imported():
    code = (
        "from farm.runtime.capture.graphs.constants import decode_constant;"
        "print(decode_constant({'operator': 'prims.fma.default', 'module': 'torch'}))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "prims.fma.default"
