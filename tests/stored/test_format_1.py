"""Checks that the database and the pulled folder that farm 0.1.0 made still open and serve.

format_1/README.md says how they were made.
"""

import gzip
import json
import shutil
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from tests.support.commands import Farm

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
STORED = HERE / "format_1"
CPU = "cpu-znver3-avx2-1t"
PULL = ("--hardware", CPU, "--hardware", "interpreter", "--accept-class", CPU, "--toolchain", "newest")
RECORDS = {"trial": 86, "final": 31, "heuristic": 2}


def needs(library, installed, tuned):
    """Skips a test under another release of a library, since farm rightly treats the winners as misses there."""
    return pytest.mark.skipif(installed != tuned, reason=f"the winners are for {library} {tuned}, not {installed}")


needs_tvm = needs("TVM", version("apache-tvm"), "0.27.0.post1")
needs_avx2 = pytest.mark.skipif(
    not {"avx2", "fma"} <= set(Path("/proc/cpuinfo").read_text().split()), reason="the winners are for AVX2"
)


@pytest.fixture
def user(tmp_path, tracking_uri):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    (tmp_path / "farm.db").write_bytes(gzip.decompress((STORED / "farm.db.gz").read_bytes()))
    return Farm(tmp_path, tracking_uri)


def bodies(database, table):
    with closing(sqlite3.connect(database)) as connection:
        rows = [json.loads(body) for (body,) in connection.execute(f"SELECT body FROM {table}")]
    return {row.get("id") or row["key"]: row for row in rows}


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*.json")}


def stored_winners():
    return [winner for file in STORED.glob("pulled/*/*/winners.json") for winner in json.loads(file.read_text())]


def stored_winner(name, **shape):
    named = (winner for winner in stored_winners() if winner["workload"]["name"] == name)
    (winner,) = (winner for winner in named if shape.items() <= winner["workload"]["shape"].items())
    return winner


def served(user, case, **variables):
    environment = user.environment | {"TVM_NUM_THREADS": "1"} | variables
    command = [sys.executable, HERE / "serve.py", case]
    done = subprocess.run(command, cwd=user.folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_database_opens_with_every_record(user):
    assert Counter(record["kind"] for record in user.records()) == RECORDS


def test_show_lists_the_winners_of_all_four_tuners(user):
    rows = user.json("show")
    assert Counter(row["tuner"] for row in rows) == {"metaschedule": 6, "relax": 1, "inductor": 2, "triton": 22}
    assert not any(row["provisional"] for row in rows)
    assert {row["workload_key"]: (row["candidate"], row["microseconds"]) for row in rows} == {
        winner["workload"]["key"]: (winner["candidate"], winner["microseconds"]) for winner in stored_winners()
    }


def test_a_fresh_pull_equals_the_stored_folder(user):
    user("pull-database", "--out", "fresh", *PULL)
    assert files_in(user.folder / "fresh") == files_in(STORED / "pulled")


def test_merging_it_into_an_empty_database_loses_nothing(user):
    merged = user.json("merge", "farm.db", "--database", "merged.db")
    assert merged == {"added": sum(RECORDS.values()), "known": 0, "skipped": 0}
    for table in ("records", "workloads"):
        assert bodies(user.folder / "merged.db", table) == bodies(user.folder / "farm.db", table)
    user("pull-database", "--from", "merged.db", "--out", "fresh", *PULL)
    assert files_in(user.folder / "fresh") == files_in(STORED / "pulled")


@needs_avx2
@needs_tvm
def test_load_serves_an_operator_and_a_function(user):
    names = ["projection", "projection", "rms_norm"]
    assert served(user, "load_kernels") == [[name, stored_winner(name)["microseconds"]] for name in names]


@needs_avx2
@needs_tvm
@needs("torch", version("torch").partition("+")[0], "2.13.0")
def test_the_backend_serves_a_model_and_its_kernels(user):
    found, model = served(user, "compile_model"), stored_winner("classifier")
    assert not {"aten::addmm", "aten::gelu", "aten::layer_norm", "aten::softmax"} & set(found["operators"])
    # Eager mode won this model's final, and the backend can know those times only from the model's own winner.
    (line,) = found["log"]
    assert f"{model['baseline'][1]:.0f} µs against {model['microseconds']:.0f}" in line


@needs_avx2
@needs("torch", str(torch.__version__), "2.13.0+cpu")
def test_apply_serves_an_inductor_graph_and_its_gemm(user):
    # A graph that comes from a cache looks no GEMM up.
    found = served(user, "apply_to_inductor", TORCHINDUCTOR_FX_GRAPH_CACHE="0", TORCHINDUCTOR_AUTOGRAD_CACHE="0")
    assert stored_winner("waves")["candidate"] == {"settings": {"realize_opcount_threshold": 4}}
    assert "empty_strided_cpu((1024, ), (1, ), torch.float32)" in found["code"]  # the envelope, which it now stores
    (miss,) = found["misses"]
    assert "no fusion settings" in miss


@needs("Triton", version("triton"), "3.9.0")
def test_apply_serves_triton_kernels_and_a_heuristic(user):
    found = served(user, "apply_to_triton", TRITON_INTERPRET="1")
    assert found["autotuned"] == stored_winner("run_scale", n=8000)["candidate"]["BLOCK"]
    assert found["captured"] == stored_winner("add")["candidate"]["BLOCK"]
    assert found["bucket"] == stored_winner("run_add")["candidate"]["BLOCK"]
    assert "it was tuned for other arguments" in found["jit_miss"]  # so the launch that raised nothing was a hit
    assert found["predicted"] == found["asked"] == [2048, 262144]
    assert ["predicted, not checked" in miss for miss in found["misses"]] == [True, True]
