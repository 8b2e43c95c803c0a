"""Tests a MetaSchedule campaign from tuning to `farm.load`."""

import shutil
from pathlib import Path

import pytest
import torch

from farm import load

pytestmark = pytest.mark.slow

JOBS = Path(__file__).parents[3] / "jobs"


def test_an_op_and_a_function_are_tuned_pulled_verified_and_loaded(farm):
    shutil.copy(JOBS / "tir_functions.py", farm.folder)
    campaign = farm.campaign(
        {"op": "dense", "bias": True, "shapes": [{"m": 13, "n": 48, "k": 31}]},
        {
            "tir": "tir_functions.py:rms_norm",
            "reference": "tir_functions.py:expected_rms_norm",
            "shapes": [{"rows": 16, "width": 256}],
        },
        hardware="cpu",
        budget={"trials": 6},
    )
    assert farm.json("tune", campaign)["outcomes"] == {"ok": 12}
    farm("pull-database", "--out", "pulled")
    farm("verify", "pulled")
    (exported,) = (farm.folder / "pulled").glob("*/metaschedule/database_tuning_record.json")
    assert len(exported.read_text().splitlines()) == 2  # a trace for each, also where the template has won
    x, weight, bias = torch.randn(13, 31), torch.randn(48, 31), torch.randn(48)
    torch.testing.assert_close(load(farm.folder / "pulled", "dense")(x, weight, bias), x @ weight.T + bias)
    x, weight = torch.randn(16, 256), torch.randn(256)
    normalised = load(farm.folder / "pulled", "rms_norm", rows=16)(x, weight)
    torch.testing.assert_close(normalised, torch.nn.functional.rms_norm(x, (256,), weight, 1e-6))
