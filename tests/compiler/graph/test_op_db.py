"""Runs a seeded sample of PyTorch's operator database, of which benchmarks/op_db.py runs all."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import DEVICES

BENCHMARK = Path(__file__).parents[3] / "benchmarks" / "op_db.py"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_a_sample_of_pytorchs_operators_gives_what_pytorch_gives(device):
    command = [sys.executable, BENCHMARK, "--device", device, "--sample", "100", "--inputs", "2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = json.loads(done.stdout.splitlines()[-1])
    assert counts["right in TVM"] >= 25
    assert counts["skipped"] + counts["not traced"] <= 10
