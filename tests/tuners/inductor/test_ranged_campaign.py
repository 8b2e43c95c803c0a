import json
import shutil
import subprocess
import sys

import pytest

from tests.support.inductor.campaigns import HERE, user_with_models

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_tuned_range_is_served_strictly_at_every_size_and_no_other(tmp_path, tracking_uri, device):
    user = user_with_models(tmp_path, tracking_uri)
    shutil.copy(HERE / "ranged_models.py", user.folder)
    entry = {
        "inductor": "ranged_models.py:layer",
        "ranges": {"length": {"from": 2, "to": 20}},
        "shapes": [{"length": 8}],
        "gemm_trials": 1,
        "fusion_trials": 1,
    }
    user("tune", user.campaign(entry, hardware=device, **({"threads": 1} if device == "cpu" else {})))
    shapes = [row["shape"]["length"] for row in user.json("show") if row["workload"] == "layer"]
    assert sorted(shapes, key=str) == [8, {"from": 2, "to": 20}]
    user("pull-database", "--out", "winners")

    every = list(range(20, 1, -1))
    steps = [[None, every], [True, every], [None, [20, 19, 21]]]
    command = [sys.executable, HERE / "ranged_program.py", device, json.dumps(steps)]
    done = subprocess.run(command, cwd=user.folder, env=user.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    automatic, dynamic, beyond = json.loads(done.stdout)
    assert (automatic, dynamic) == ([False, True, False], [True, False])  # the last graph is the listed size's
    assert "MissError" in beyond and "outside the tuned ranges (length 2 to 20)" in beyond
