"""Tests exporting to, and importing from, stock MetaSchedule's database."""

import json
import subprocess
import sys

import pytest
from tvm.s_tir import meta_schedule as ms

from farm.compiler.schedules.design_space import DesignSpace
from farm.compiler.tir.targets import target_for
from farm.compiler.tir.traces import candidate_of
from farm.compiler.tir.workloads import from_definition
from farm.database.store import open_store
from farm.errors import InputError
from farm.tuners.metaschedule.export import RECORDS_FILE, WORKLOADS_FILE
from farm.tuners.metaschedule.tuner import TUNER
from farm.tuners.protocol import Knowledge
from tests.support import tir_kernels
from tests.support.metaschedule import CONV, ROOT, checked, cpu_site, discover, take

SHAPE = {"m": 16, "n": 32, "k": 24}

PLAIN_TVM = """
import sys, numpy as np, tvm, tir_kernels
from tvm.s_tir import meta_schedule as ms

database = ms.database.JSONDatabase(work_dir=sys.argv[1], allow_missing=False)
records = database.get_all_tuning_records()
assert len(records) == 4
for record in records:
    tvm.tirx.build(database.query_schedule(record.workload.mod, record.target, "main").mod, record.target)
target = records[0].target
assert ms.tir_integration.compile_tir(database, tir_kernels.axpy, target) is not None
sch = ms.tir_integration.compile_tir(database, tir_kernels.matmul(16, 32, 24), target)
a, b, c = (np.random.rand(*shape).astype("float32") for shape in ((16, 24), (24, 32), (16, 32)))
tensors = [tvm.runtime.tensor(array) for array in (a, b, c)]
tvm.tirx.build(sch.mod, target)(*tensors)
np.testing.assert_allclose(tensors[2].numpy(), a @ b, rtol=1e-5)
assert not any(name.startswith("farm") for name in sys.modules)
"""


@pytest.fixture
def site(tmp_path):
    return cpu_site(tmp_path)


def sample(task, site, count):
    space = DesignSpace(from_definition(task.workload["definition"]), site.hardware, 0)
    return [space.apply(space.sample(plausible=True), seed) for seed in range(1, count + 1)]


@pytest.fixture
def workdir(site, tmp_path):
    """Returns a work directory that stock TVM wrote, with two measured records and a failure."""
    task = discover(site, tir="tir_kernels.py:matmul", shapes=SHAPE)
    database = ms.database.JSONDatabase(work_dir=str(tmp_path))
    workload = database.commit_workload(ms.tune_context._normalize_mod(tir_kernels.matmul(**SHAPE)))
    for sch, seconds in zip(sample(task, site, 3), (2e-6, 1e10, 3e-6), strict=True):
        database.commit_tuning_record(
            ms.database.TuningRecord(sch.trace, workload, [seconds], target_for(site.hardware))
        )
    return tmp_path


@pytest.mark.slow
def test_plain_tvm_reads_an_export(site, tmp_path):
    entries = [
        {"tir": "tir_kernels.py:matmul", "shapes": SHAPE},
        {"tir": "tir_kernels.py:axpy"},
        {"op": "conv2d", "shapes": CONV, "bias": True},
        {"op": "dense", "shapes": SHAPE},
    ]
    tasks = [discover(site, **entry) for entry in entries]
    candidates = [task.stock[0] for task in tasks[:-1]] + [candidate_of(*sample(tasks[-1], site, 1))]
    winners = [(task.workload, candidate, 5.0) for task, candidate in zip(tasks, candidates, strict=True)]
    assert TUNER.export(winners, site.hardware, tmp_path / "out") == {"intrinsic_modules": []}
    subprocess.run([sys.executable, "-c", PLAIN_TVM, tmp_path / "out"], cwd=ROOT, check=True)
    assert {w["key"] for w in TUNER.read_foreign(tmp_path / "out").workloads} == {t.workload["key"] for t in tasks}


def test_a_work_directory_becomes_unchecked_seeds(workdir, site):
    task = discover(site, tir="tir_kernels.py:matmul", shapes=SHAPE)
    imported = TUNER.read_foreign(workdir)
    assert imported == TUNER.read_foreign(workdir) and imported.problems == []
    assert [workload["key"] for workload in imported.workloads] == [task.workload["key"]]
    assert [trial["microseconds"] for trial in imported.trials] == [pytest.approx(2), None, pytest.approx(3)]
    assert {trial["check"]["kind"] for trial in imported.trials} == {"unchecked"}
    seed = imported.trials[0]["candidate"]
    assert take(TUNER.searcher(task, Knowledge(seeds=[seed]), site), 2)[1] == seed
    checked(task, site, seed)


def test_bad_lines_are_named_and_the_rest_is_kept(workdir):
    good = json.loads((workdir / RECORDS_FILE).read_text().splitlines()[0])
    importing = [[["Annotate", ["b0", '"/some/file.ll"'], ["pragma_import_llvm"], []]], []]
    lines = [json.dumps([5, good[1]]), json.dumps([0, [importing, *good[1][1:]]]), json.dumps(good)[:50]]
    with (workdir / RECORDS_FILE).open("a") as records, (workdir / WORKLOADS_FILE).open("a") as workloads:
        records.write("\n".join(lines))
        workloads.write("[1]\n")
    imported = TUNER.read_foreign(workdir)
    assert len(imported.trials) == 3
    assert [problem.removeprefix(f"{workdir}/") for problem in imported.problems] == [
        f"{WORKLOADS_FILE}:2: it is not [hash, module]",
        f"{RECORDS_FILE}:4: its workload, line 6 of {WORKLOADS_FILE}, is missing or unreadable",
        f"{RECORDS_FILE}:5: it uses pragma_import, which stored functions and traces may not",
        f"{RECORDS_FILE}:6: it is not valid JSON",
    ]


def test_other_folders_are_told_from_incomplete_ones(tmp_path):
    assert TUNER.read_foreign(tmp_path) is None
    (tmp_path / RECORDS_FILE).touch()
    with pytest.raises(InputError, match=f"has no {WORKLOADS_FILE}"):
        TUNER.read_foreign(tmp_path)


def test_merging_a_work_directory_gives_seeds_and_no_winner(command, workdir):
    assert [command("merge", workdir, "--json").json["added"] for _ in range(2)] == [3, 0]
    (shown,) = command("show", "--json").json
    assert (shown["check"], shown["provisional"]) == ("unchecked", True)
    assert command("pull-database", "--out", workdir / "pulled", "--toolchain", "newest").status == 1
    (imported,) = open_store().tasks()
    assert open_store().seeds(imported._replace(toolchain="installed"), 1) == [shown["candidate"]]
