"""Captures whole programs: what there is to gain from them, their misses, and those that hang."""

import sys

import psutil
import pytest
import torch
import yaml

import farm as farm_package
from farm.campaign.plan import plan_campaign
from farm.driver.task_run import with_settings
from farm.errors import MissError, MissWarning
from farm.runtime.capture.gains import estimate_gains
from farm.runtime.capture.logs import MergedLog, SampledLaunch
from farm.runtime.capture.session import CaptureSession
from farm.runtime.folder import write_folder
from farm.runtime.timing.log import EntryTiming, RunTiming
from farm.tuners.protocol import Task
from tests.support.triton.worker import HERE

STORED = HERE.parents[1] / "stored"


@pytest.mark.slow
def test_a_capture_times_no_config_and_says_what_there_is_to_gain(farm):
    result = farm(
        "capture", "--out", "c.yaml", "--", sys.executable, HERE / "captured_program.py", TRITON_INTERPRET="1"
    )
    assert result.stdout.splitlines() == ["searching: False", "total: 120.0"]  # reset once, as autotuning does
    graph, kernel = yaml.safe_load((farm.folder / "c.yaml").read_text())["workloads"]
    assert [(each["name"], each["weight"]) for each in (graph, kernel)] == [("product", 3), ("count", 3)]
    assert [item.share for item in plan_campaign(farm.folder / "c.yaml").items] == [graph["share"], kernel["share"]]
    assert 0 < graph["share"] + kernel["share"] < 1
    for words in ("product (inductor, 3 calls)", "count (triton, 3 calls)", "which farm cannot touch", "at most"):
        assert words in result.stderr
    assert "roofline could not" not in result.stderr


def test_shares_are_of_each_ranks_own_time_and_bound_the_speed_up():
    def launch(name, task, count):
        return SampledLaunch({"function": name}, "interpreter", 1, count, task)

    log = MergedLog([launch("a", "a1", 30), launch("a", "a1", 10), launch("a", "a2", 5), launch("b", "b", 5)])
    seconds = {"a1": 4.0, "a2": 1.0, "b": 2.5, "not captured": 1.0}
    entries = {key: EntryTiming(key, True, seconds=each) for key, each in seconds.items()}
    gains = estimate_gains(log, RunTiming(5.0, entries, process_seconds=10.0))
    assert [sample.share for sample in log.samples] == pytest.approx([0.3, 0.1, 0.1, 0.25])
    assert [(each.name, each.calls, each.share) for each in gains.entries] == [("a", 45, 0.5), ("b", 5, 0.25)]
    assert (gains.untouched, gains.best_speedup) == (0.25, 4)
    assert estimate_gains(log, RunTiming(0.0, {})) is None


@pytest.mark.parametrize(("share", "trials"), [(None, 80), (0.5, 80), (0.05, 40), (0, 10)])
def test_a_small_share_gets_fewer_trials(share, trials):
    entry = {"op": "dense", "shapes": {"m": 1, "n": 2, "k": 3}, "share": share}
    (item,) = plan_campaign({"workloads": [entry]}).items
    assert with_settings(Task({}, (), default_trials=80), item).default_trials == trials
    assert with_settings(Task({}, (), stock=({},) * 60, default_trials=80), item).default_trials >= 60


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_misses_of_the_backend_and_of_load_are_saved(tmp_path, strict):
    write_folder(tmp_path / "winners", [])
    options = {"database": tmp_path / "winners", "strict": strict}
    session = CaptureSession(tmp_path / "misses.yaml", misses_only=True)
    try:
        with pytest.raises(MissError) if strict else pytest.warns(MissWarning):
            torch.compile(lambda x: x @ x, backend="farm", options=options)(torch.rand(4, 4))
        torch.compile(lambda x: x.sin(), backend="farm")(torch.rand(4))  # with no folder, nothing is missed
        for name in ("dense", "dense", "my_function"):
            with pytest.raises(MissError):
                farm_package.load(tmp_path / "winners", name, m=2, n=3, k=4, bias=True)
    finally:
        session.finish()
        torch.compiler.reset()
    graph, dense = plan_campaign(tmp_path / "misses.yaml").items
    assert "matmul" in (tmp_path / graph.request.spec["model"]).read_text()
    assert (dense.request.shape, dense.options["bias"]) == ({"m": 2, "n": 3, "k": 4}, True)
    assert "cannot replay my_function" in (tmp_path / "misses.yaml").read_text()


@pytest.mark.slow
def test_the_inductor_miss_that_ends_a_program_is_saved(farm):
    """The view before it is no miss."""
    program = "import torch; torch.compile(lambda x: x * 2)(torch.compile(lambda x: x[1:])(torch.ones(3)))"
    options = ("--database", STORED / "format_1" / "pulled", "--on-miss", "error", "--save-misses", "misses.yaml")
    assert "MissError" in farm("run", *options, "--", sys.executable, "-c", program, status=1).stderr
    assert [item.tuner.name for item in plan_campaign(farm.folder / "misses.yaml").items] == ["inductor"]


HANGING = """
import os, signal
from farm.runtime.capture.session import CaptureSettings
os.fork()
CaptureSettings.in_force().log({"op": "dense", "name": "dense", "hardware": ["cpu"], "shapes": [dict(m=1, n=2, k=3)]})
os.write(1, b"%d " % os.getpid())
signal.pause()
"""


@pytest.mark.slow
def test_a_program_that_hangs_is_stopped_with_its_ranks_and_its_work_is_kept(farm):
    result = farm("capture", "--out", "c.yaml", "--seconds", "4", "--", sys.executable, "-c", HANGING)
    assert "was stopped after 4 s" in result.stderr and len(plan_campaign(farm.folder / "c.yaml").items) == 1
    ranks = [psutil.Process(int(each)) for each in result.stdout.split() if psutil.pid_exists(int(each))]
    assert len(result.stdout.split()) == 2 and all(rank.status() == psutil.STATUS_ZOMBIE for rank in ranks)


ON_GPU = """
import torch
layer = torch.compile(torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU()).cuda())
for rows in (256, 256, 256, 512, 512, 512):
    with torch.autocast("cuda", torch.bfloat16):
        result = layer(torch.randn(rows, 512, device="cuda"))
    result.sum().backward()
"""


@pytest.mark.gpu
@pytest.mark.slow
def test_training_on_a_gpu_is_captured_tuned_and_then_a_hit(farm):
    program = ("--", sys.executable, "-c", ON_GPU)
    assert "at the roofline" in farm("capture", "--out", "c.yaml", *program).stderr
    (farm.folder / "c.yaml").write_text("budget: {trials: 2}\n" + (farm.folder / "c.yaml").read_text())
    farm("tune", "c.yaml")
    farm("pull-database", "--out", "winners")
    farm("run", "--database", "winners", "--on-miss", "error", *program)
