"""Tunes the campaigns in jobs/ on small shapes: on the interpreter, and on a GPU where there is one."""

import pytest
import yaml

from farm.campaign.plan import plan_campaign
from farm.hardware.classes import INTERPRETER
from farm.hardware.gpus import visible_gpus
from tests.support.triton.worker import JOBS, worker

MOE = {"tokens": 9, "experts": 4, "hidden": 64, "intermediate": 48, "top_k": 2}
SMALL = [
    ("matmul", {"m": 33, "n": 70, "k": 100}),
    ("attention", {"heads": 2, "length": 70, "dim": 32, "causal": True}),
    ("attention", {"heads": 1, "length": 70, "dim": 32, "causal": False}),
    ("rms_norm", {"rows": 5, "columns": 100}),
    ("moe", MOE | {"routing": "skewed"}),
]


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("job", "shape"), SMALL)
@pytest.mark.slow
def test_kernels_match_their_references(job, shape, on_gpu):
    assert plan_campaign(JOBS / f"{job}.yaml").items
    entry = yaml.safe_load((JOBS / f"{job}.yaml").read_text())["workloads"][-1] | {"shapes": [shape]}
    hardware = visible_gpus()[0].hardware if on_gpu else INTERPRETER
    (tuned,) = worker(hardware).tune(entry.pop("triton"), JOBS, trials=2, **entry)
    outcomes = {outcome for _, outcome, _ in tuned.trials} - {"out_of_resources"}
    assert outcomes == {"ok"}, tuned.errors() or tuned.uncheckable
