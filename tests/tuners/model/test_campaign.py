"""Tune, pull, and run with `strict`, as a user would."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from farm.errors import MissError
from farm.runtime.folder import PulledFolder, write_folder
from tests.support import models
from tests.support.commands import Farm
from tests.support.models import DEVICES, assert_same, in_tvm, operators_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("inference")]

MODELS = Path(models.__file__)


@pytest.fixture(scope="module", params=DEVICES)
def tuned(request, tmp_path_factory, tracking_uri):
    """The device, the user, and the pulled folder."""
    user = Farm(tmp_path_factory.mktemp("models"), tracking_uri)
    (user.folder / "models.py").write_bytes(MODELS.read_bytes())
    entries = [{"model": f"models.py:{name}"} for name in ("transformer", "conv_net")]
    entries.append({"model": "models.py:dense", "shapes": [{"rows": 8}, {"rows": 12}]})
    user.campaign(*entries, hardware=request.param, threads=1, budget={"trials": 2})
    assert set(user.json("tune", "campaign.yaml")["outcomes"]) == {"ok"}
    user("pull-database", "--out", "pulled")
    return request.param, user, user.folder / "pulled"


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", "1")


def on(device, made):
    return made[0].to(device), [x.to(device) for x in made[1]]


@pytest.mark.parametrize("make", [models.transformer, models.conv_net])
@pytest.mark.parametrize("keep_pytorch", [False, True])
def test_a_tuned_model_has_no_miss(tuned, make, keep_pytorch):
    device, _, folder = tuned
    model, inputs = on(device, make())
    compiled = in_tvm(model, database=folder, strict=True, keep_pytorch=keep_pytorch)
    for _ in range(4):
        assert_same(compiled, model, *inputs, tolerance=2e-3 if device == "cuda" else 2e-5)


def test_each_tuned_shape_hits_and_another_misses(tuned):
    device, _, folder = tuned
    model = models.dense()[0].to(device)
    compiled = in_tvm(model, database=folder, strict=True)
    for rows in (8, 12):  # Dynamo makes the second graph dynamic
        assert_same(compiled, model, torch.randn(rows, 32, device=device))
    with pytest.raises(MissError, match=r"\[9, 48\]"):
        compiled(torch.randn(9, 32, device=device))


def test_records_put_pytorch_beside_each_kernel_and_model(tuned):
    finals = tuned[1].records("final")
    baselines = {(final["tuner"], final["baseline"]["name"]) for final in finals}
    assert baselines == {("metaschedule", "pytorch"), ("relax", "eager")}
    (whole,) = (final for final in finals if final["name"] == "transformer")
    assert {finalist["candidate"]["attention"] for finalist in whole["finalists"]} <= {"fused", "tvm", "pytorch"}
    assert sum(final["name"].startswith("transformer/matmul") for final in finals) == 5  # two of them merged
    assert all(("untuned" in final) == (final["tuner"] == "relax") for final in finals)


@pytest.mark.parametrize("pytorch_wins_in", ["metaschedule", "relax", None])
def test_pytorch_is_kept_where_the_records_say_that_it_wins(tuned, tmp_path, pytorch_wins_in):
    device, _, folder = tuned
    sections = []
    for section in PulledFolder(folder).sections():
        baseline = ("pytorch", 0.01 if section.tuner == pytorch_wins_in else 1e9)
        winners = [dataclasses.replace(winner, baseline=baseline) for winner in section.winners]
        sections.append(dataclasses.replace(section, winners=winners))
    model, inputs = on(device, models.dense())
    edited = write_folder(tmp_path / "edited", sections).path
    compiled = in_tvm(model, database=edited, strict=True, keep_pytorch=True, cuda_graphs=False)
    assert_same(compiled, model, *inputs)
    assert any("addmm" in name for name in operators_run(compiled, *inputs)) == bool(pytorch_wins_in)


def test_farm_run_supplies_the_folder_and_the_backend_stays_light(tuned):
    device, user, folder = tuned
    program = f"""
import sys, torch, models
model, (x,) = models.dense()
torch.compile(model.to("{device}"), backend="farm", options={{"strict": True}})(x.to("{device}"))
print(sorted(set(sys.modules) & {{"ray", "mlflow", "sqlalchemy", "pydantic", "typer", "xgboost"}}))
"""
    assert user("run", "--database", folder, "--", sys.executable, "-c", program, TVM_NUM_THREADS="1").stdout == "[]\n"


def test_a_built_model_runs_with_tvm_alone(tuned):
    device, user, folder = tuned
    user("build", "models.py:conv_net", "--database", folder, "--out", "model.so", "--strict")
    model, (x,) = models.conv_net()
    program = f"""
import sys
sys.modules["torch"] = sys.modules["farm"] = None
import numpy, tvm
from tvm import relax
device = tvm.device("{device}")
vm = relax.VirtualMachine(tvm.runtime.load_module("model.so"), device)
print(vm["main"](tvm.runtime.tensor(numpy.array({x.tolist()}, "float32"), device)).numpy().tolist())
"""
    printed = subprocess.run([sys.executable, "-c", program], cwd=user.folder, capture_output=True, text=True)
    assert printed.returncode == 0, printed.stderr
    torch.testing.assert_close(torch.tensor(eval(printed.stdout)), model(x))


def test_meta_schedule_tunes_what_is_missing_and_keeps_the_rest(tuned, tmp_path, monkeypatch):
    device, user, folder = tuned
    for name in ("FARM_DATABASE", "MLFLOW_TRACKING_URI"):
        monkeypatch.setenv(name, user.environment[name])
    old = PulledFolder(folder)
    copy = write_folder(tmp_path / "copy", old.sections(), files=old.files).path
    model, inputs = on(device, models.dense(rows=5))
    trials = len(user.records("trial"))
    assert_same(in_tvm(model, database=copy, scheduler="meta_schedule", trials=2, strict=True), model, *inputs)
    assert len(user.records("trial")) == trials + 2
    counts = [{x.tuner: len(x.winners) for x in each.sections()} for each in (old, PulledFolder(copy))]
    assert counts[1] == counts[0] | {"metaschedule": counts[0]["metaschedule"] + 1}
