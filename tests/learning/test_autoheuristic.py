"""Tests importing and exporting the logs of PyTorch's AutoHeuristic, and registering a model with it."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from torch._inductor.autoheuristic import autoheuristic
from torch._inductor.autoheuristic.autoheuristic_utils import AHContext, AHMetadata
from torch._inductor.autoheuristic.learned_heuristic_controller import LearnedHeuristicController

import farm
from farm.database.task_results import Selection
from farm.learning.autoheuristic_import import read_logs, require_consistent
from farm.learning.training import learn
from farm.runtime.heuristics import autoheuristic_names
from farm.runtime.heuristics.subjects import gemm_context
from farm.runtime.inductor.gemms import ATEN, Gemm
from tests.support import records
from tests.support.heuristics import BLOCKS, SIZES, add_trials, microseconds

METADATA = {
    "shared_memory": 232448,
    "device_capa": [9, 0],
    "name": "op",
    "numerical_features": ["m"],
    "categorical_features": ["dtype"],
}
HEADER = "m,dtype,choice,feedback"


def write_log(path, *lines, **changes):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join([json.dumps(METADATA | changes), *lines]) + "\n")
    return path


def context_of(m):
    context = AHContext()
    context.add_feature("m", m)
    context.add_feature("dtype", torch.float16, is_categorical=True)
    return context


@pytest.fixture
def log(tmp_path, monkeypatch):
    """Returns the path of a log that PyTorch itself wrote, as if on an H100."""
    path = tmp_path / "NVIDIA_H100_80GB_HBM3" / "op.txt"
    path.parent.mkdir()
    monkeypatch.setattr(torch._inductor.config, "autoheuristic_log_path", str(path))
    monkeypatch.setattr(autoheuristic, "get_gpu_shared_memory", lambda: 232448)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    for m in SIZES:
        logger = autoheuristic.AutoHeuristic(str, [], None, context_of(m), "op")
        for block in BLOCKS:
            logger.save_data(f"block={block}", microseconds(m, block) / 1000)
        logger.save_data("huge", float("inf"))
    monkeypatch.undo()
    return path


@pytest.mark.slow
def test_a_log_merges_once_exports_again_and_trains_a_heuristic_for_inductor(log, command, home_store, tmp_path):
    merged = command("merge", log.parent, log, "--json").json
    assert merged == {"added": 70, "known": 70, "skipped": 0}

    assert command("export-autoheuristic", "--out", tmp_path / "out").status == 0
    exported = tmp_path / "out" / records.GPU / "op.txt"
    assert exported.read_text().splitlines()[:2] == log.read_text().splitlines()[:2]
    before, after = (
        {(each["workload"], each["hardware"], each["candidate"]["choice"]): each["samples"] for each in trials}
        for trials in (read_logs(log).trials, read_logs(exported).trials)
    )
    assert after == {key: pytest.approx(samples) for key, samples in before.items()}

    assert [each.problem for each in learn(home_store, Selection(), max_leaves=8, max_slowdown=1.25)] == [None]
    folder = farm.pull(tmp_path / "pulled", hardware=records.GPU).folder.path
    registered = farm.load_heuristic(folder, "op", hardware=records.GPU).register()

    def decision(m, shared_memory=232448, capability=(9, 0), choices=("block=32", "block=128", "block=512")):
        metadata = AHMetadata(shared_memory, capability, list(choices), "op")
        return LearnedHeuristicController(metadata, context_of(m)).get_decision()

    try:
        with pytest.warns(farm.MissWarning, match="predicted, not checked"):
            assert [decision(500), decision(2000), decision(8000)] == ["block=128", "block=512", "block=512"]
        assert [decision(99_999), decision(500, 166912), decision(500, capability=(10, 0))] == [None] * 3
    finally:
        LearnedHeuristicController.existing_heuristics["op"].remove(registered)


@pytest.mark.parametrize(
    ("lines", "changes", "named"),
    [
        ([HEADER, "1,a,x,1", json.dumps(METADATA | {"shared_memory": 1})], {}, ":4: inconsistent .* shared_memory"),
        (["m,k,dtype,choice,feedback"], {}, ":2: inconsistent .* about k"),
        (["m,dtype"], {}, "choice,feedback"),
        ([HEADER], {"device_capa": [9]}, "device_capa"),
        ([HEADER], {"name": None}, "name is malformed"),
    ],
)
def test_bad_metadata_is_refused_by_name(tmp_path, lines, changes, named):
    with pytest.raises(farm.InputError, match=named):
        read_logs(write_log(tmp_path / "op.txt", *lines, **changes))


def test_logs_must_agree_with_each_other_and_with_the_database(tmp_path, home_store, command):
    first = write_log(tmp_path / "NVIDIA_H100" / "a.txt", HEADER, "1,a,x,1")
    second = write_log(tmp_path / "NVIDIA_H100" / "b.txt", "m,choice,feedback", "1,x,1", categorical_features=[])
    result = command("merge", first, second)
    assert result.status == 2 and "categorical_features" in result.err and not list(home_store.records())

    imported = read_logs(first)
    home_store.add(imported.trials, imported.workloads)
    require_consistent([first, write_log(tmp_path / "NVIDIA_A100" / "a.txt", HEADER, device_capa=[8, 0])], home_store)
    with pytest.raises(farm.InputError, match="categorical_features"):
        require_consistent([second], home_store)


def test_bad_rows_are_skipped_by_line_and_repeats_are_kept(tmp_path):
    rows = ["1,a,x,0.5", "1,a,x,0.5", "s0,a,x,1", "1,a,x,nan", "1,a,x,-1", "1,a"]
    imported = read_logs(write_log(tmp_path / "op.txt", HEADER, *rows))
    assert [trial["microseconds"] for trial in imported.trials] == [500, 500]
    assert len({trial["id"] for trial in imported.trials}) == 2
    assert [problem.split(":")[1] for problem in imported.problems] == ["5", "6", "7", "8"]


@pytest.mark.parametrize(
    "lines",
    [
        ['"m","dtype","choice","feedback"', '"1","True","x","0.5"'],
        ["m, dtype, choice, feedback", '1, True, "x", 0.5'],
        [f"{HEADER} ", "1,True ,x,0.5 ", " "],
        [f"{HEADER},", "1,TRUE,x,0.5,", ",,,,"],
        ["Feedback,Choice,Dtype,M", "0.5,x,True,1"],
    ],
)
def test_a_log_that_another_tool_saved_again_gives_the_same_records(tmp_path, lines):
    plain = read_logs(write_log(tmp_path / "op.txt", HEADER, "1,True,x,0.5"))
    saved = read_logs(write_log(tmp_path / "again" / "op.TXT", *lines).parent)
    assert (saved.trials, saved.problems) == (plain.trials, [])
    assert [trial["shape"] for trial in saved.trials] == [{"m": 1, "dtype": "True"}]


def test_kernels_and_products_export_under_inductors_names(command, home_store, tmp_path):
    add_trials(home_store, SIZES[:1])
    gemm = asdict(Gemm("mm", "float16", 2, 1, 8, 16, 32, [[32, 1], [1, 32]]))
    tile = {"template": "triton", "BLOCK_M": 1, "BLOCK_N": 2, "BLOCK_K": 3, "num_stages": 4, "num_warps": 5}
    trials = [records.trial(0, 20.0, tuner="inductor", hardware=records.GPU, candidate=each) for each in (ATEN, tile)]
    home_store.add(trials, [records.workload(tuner="inductor", definition={"gemm": gemm})])
    assert command("export-autoheuristic", "--out", tmp_path / "out").status == 0

    assert (tmp_path / "out" / records.GPU / "mm.txt").read_text().splitlines()[1:] == [
        "m,k,n,mat1_dtype,mat2_dtype,mat1_stride_0,mat1_stride_1,mat2_stride_0,mat2_stride_1,"
        "mat1_iscontig,mat2_iscontig,using_tf32,choice,feedback",
        *(
            f"8,32,16,torch.float16,torch.float16,32,1,1,32,True,False,not_float_32,{choice},0.02"
            for choice in ("extern_mm", "type=triton_BLOCK-M=1_BLOCK-K=3_BLOCK-N=2_numstages=4_numwarps=5")
        ),
    ]
    assert autoheuristic_names.mm_context(autoheuristic_names.mm_features(gemm)) == gemm_context(gemm)
    imported = read_logs(tmp_path / "out")
    assert (len(imported.trials), imported.problems) == (2 + len(BLOCKS), [])


def test_an_export_replaces_only_its_own_unchanged_logs(command, home_store, tmp_path):
    add_trials(home_store, SIZES[:1])
    (exported,) = map(Path, command("export-autoheuristic", "--out", tmp_path / "out").out.split())
    first = exported.read_text()
    add_trials(home_store, SIZES[1:2])
    assert command("export-autoheuristic", "--out", tmp_path / "out").status == 0
    assert exported.read_text() != first
    exported.write_text(appended := exported.read_text() + "a row of the user's\n")
    assert command("export-autoheuristic", "--out", tmp_path / "out").status == 2
    assert exported.read_text() == appended
