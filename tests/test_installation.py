"""The built wheel, used far from the checkout."""

import json
import subprocess
import sys
import zipfile

import pytest

from tests.support.clusters import REPOSITORY
from tests.support.commands import Farm

SERVER_SIDE = ("alembic", "mlflow", "psutil", "pydantic", "ray", "rich", "sklearn", "sqlalchemy", "typer", "yaml")


@pytest.fixture(scope="module")
def installed(tmp_path_factory, tracking_uri):
    farm = Farm(tmp_path_factory.mktemp("installed"), tracking_uri)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", farm.folder, REPOSITORY]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(farm.folder.glob("*.whl"))).extractall(farm.folder / "site")
    farm.environment["PYTHONPATH"] = str(farm.folder / "site")
    campaign = farm.campaign({"op": "dense", "activation": "relu", "shapes": {"m": 5, "n": 7, "k": 3}})
    campaign.write_text(campaign.read_text() + "budget: {trials: 2}\n")
    assert farm.json("tune", campaign)["outcomes"] == {"ok": 2}
    farm("pull-database", "--out", "winners")
    return farm


def python(farm, code):
    result = subprocess.run([sys.executable, "-c", code], cwd=farm.folder, env=farm.environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode()


def test_a_winner_runs_without_the_farms_own_dependencies(installed):
    code = f"""
import sys, torch
sys.modules.update(dict.fromkeys({SERVER_SIDE}))
import farm
farm.apply("winners")
x, weight = torch.randn(5, 3), torch.randn(7, 3)
torch.testing.assert_close(farm.load("winners", "dense", m=5, n=7, k=3)(x, weight), (x @ weight.T).relu())
print(farm.__file__)
"""
    assert python(installed, code).startswith(str(installed.folder / "site"))


def test_help_imports_nothing_slow(installed):
    code = "import sys, json, farm.cli.main; print(json.dumps(list(sys.modules)))"
    assert not {"torch", "tvm", "triton", "ray", "mlflow", "sqlalchemy"} & set(json.loads(python(installed, code)))


def test_verify_offline_finds_gaps_and_damage(installed):
    assert "failed" not in installed("verify", "winners", "--offline", "--campaign", "campaign.yaml").stdout
    wider = installed.campaign({"op": "dense", "shapes": {"m": 6, "n": 7, "k": 3}}, file="wider.yaml")
    assert "m=6 n=7: no winner" in installed("verify", "winners", "--offline", "--campaign", wider, status=1).stdout
    installed("pull-database", "--out", "damaged")
    next((installed.folder / "damaged").glob("*/*/winners.json")).write_text("[]")
    assert "does not match its checksum" in installed("verify", "damaged", "--offline", status=1).stdout
    assert "does not exist" in installed("verify", "nowhere", status=2).stderr
