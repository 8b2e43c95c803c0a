"""One campaign on the CPU, pulled and applied in every way."""

import re
import shlex
from dataclasses import replace

import pytest

from farm.runtime.folder import PulledFolder, write_folder
from tests.support.inductor.campaigns import deploy, program, user_with_models

pytestmark = pytest.mark.slow

ADAPTER, HELPERS = "farm.runtime.inductor.adapter", ("threads", "retracing", "operands")
STORED_ENVELOPE = {"settings": {"realize_opcount_threshold": 4}}


@pytest.fixture(scope="module")
def user(tmp_path_factory, tracking_uri):
    user = user_with_models(tmp_path_factory.mktemp("inductor"), tracking_uri)
    entry = {"inductor": "tiny_models.py:waves", "space": STORED_ENVELOPE["settings"]}
    assert user.json("tune", user.campaign(entry, hardware="cpu", threads=1))["outcomes"] == {"ok": 3}
    user("pull-database", "--out", "winners", "--artifacts-from", shlex.join(program({"model": "waves"})))
    return user


def with_settings(user, name, settings):
    """An earlier pull, whose model had another winner."""
    (section,) = PulledFolder(user.folder / "winners").sections()
    winners = [
        replace(winner, candidate={"settings": settings}) if winner.workload["name"] == "waves" else winner
        for winner in section.winners
    ]
    write_folder(user.folder / name, [replace(section, winners=winners)])
    return {"model": "waves", "folder": name}


def for_another_class(user):
    folder = PulledFolder(user.folder / "winners")
    (section,) = folder.sections()
    other = section.hardware.with_threads(3)
    files = {name.replace(str(section.hardware), str(other)): content for name, content in folder.files.items()}
    write_folder(user.folder / "borrowed", [replace(section, hardware=other)], accepted=[other], files=files)
    return {"model": "waves", "folder": "borrowed"}


@pytest.fixture(scope="module")
def runs(user):
    tuned = {"model": "waves", "folder": "winners"}
    failing = tuned | {"forget": True, "functions": [f"{ADAPTER}.compiling.compile_fx_inner"]}
    return deploy(
        user,
        plain={"model": "waves"},
        tuned=tuned,
        again=tuned,
        older=with_settings(user, "older", STORED_ENVELOPE["settings"] | {"fusion_order": "nearest"}),
        unasked=tuned | {"forget": True},
        borrowed=for_another_class(user) | {"forget": True, "load_artifacts": True},
        loaded=tuned | {"forget": True, "load_artifacts": True},
        max_autotune=tuned | {"mode": "max-autotune"},
        unshipped=tuned | {"compiling": {"size_asserts": False}, "load_artifacts": True},
        refused=tuned | {"rows": 7, "on_miss": "error"},
        other_shape=tuned | {"rows": 7},
        frozen=tuned | {"compiling": {"freezing": True}, "on_miss": "error"},
        second_shape={"model": "waves", "calls": [["winners", 7], [None, 256], [None, 9], [None, 11]]},
        second_folder={"model": "waves", "calls": [["winners", 256], [None, 256], ["older", 256]]},
        without_helpers=tuned | {"forget": True, "modules": [f"{ADAPTER}.{name}" for name in HELPERS]},
        failing_hook=tuned | {"forget": True, "functions": [f"{ADAPTER}.choices._fusion_kind"]},
        failing_compilation=failing,
        failing_again=failing | {"functions": [], "modules": [f"{ADAPTER}.compiling"]},
        failing_strictly=failing | {"on_miss": "error"},
        foreign_option=with_settings(user, "foreign", {"cpp.cxx": "touch"}),
    )


def kernels(run):
    return re.findall(r"'''(.*?)'''", run["code"], re.DOTALL)


def test_the_model_and_its_gemm_have_checked_winners_and_rooflines(user):
    model, gemm = sorted(user.json("show"), key=lambda row: row["workload"])
    assert (model["workload"], model["candidate"], model["check"]) == ("waves", STORED_ENVELOPE, "reference")
    assert (gemm["workload"], gemm["shape"]) == ("waves/addmm", {"m": 256, "n": 1024, "k": 8})
    assert model["roofline"] > 0 and gemm["roofline"] > 0
    finals = {final["name"]: final for final in user.records("final")}
    assert [each["candidate"] for each in finals["waves"]["finalists"] if each["stock"]] == [{}]
    assert finals["waves/addmm"]["work"]["flops"] == 2 * 256 * 1024 * 8


def test_the_pulled_settings_change_the_generated_code(runs):
    plain, tuned = runs["plain"], runs["tuned"]
    buffer = "empty_strided_cpu((1024, ), (1, ), torch.float32)"
    assert buffer in tuned["code"] and buffer not in plain["code"]
    assert kernels(tuned) != kernels(plain)
    assert tuned["difference"] < 1e-5 and tuned["misses"] == []


def test_the_cache_serves_a_pull_its_own_code_only(runs):
    assert runs["again"]["cached"] == 1
    assert runs["older"]["cached"] == 0  # though Inductor's own options are the same


def test_artifacts_are_loaded_only_on_request_and_for_their_own_class(runs):
    assert (runs["unasked"]["cached"], runs["borrowed"]["cached"], runs["loaded"]["cached"]) == (0, 0, 1)
    assert "holds no compiled artifacts" in runs["borrowed"]["misses"][0]
    assert runs["loaded"]["misses"] == [] and runs["loaded"]["difference"] < 1e-5
    assert "the compiled artifacts lack graph" in runs["unshipped"]["misses"][0]


def test_max_autotune_gets_the_same_code_and_benchmarks_nothing(runs):
    assert kernels(runs["max_autotune"]) == kernels(runs["tuned"])
    assert runs["max_autotune"]["benchmarks"] == 0


def test_a_miss_is_reported_and_compiles_as_usual(runs):
    graph, gemm = runs["other_shape"]["misses"]
    assert "no fusion settings" in graph and "float32 addmm(m=7, n=1024, k=8)" in gemm
    assert runs["other_shape"]["difference"] < 1e-5
    assert "MissError" in runs["refused"]["error"]


def test_frozen_weights_are_a_miss(runs):
    assert "weights are frozen" in runs["frozen"]["error"]


def test_a_tuned_shape_is_served_though_it_is_not_the_programs_first(runs):
    _, tuned, untuned, further = runs["second_shape"]
    assert tuned == {"compiled": 1, "misses": []}
    assert "its shapes are dynamic" in untuned["misses"][0] and further["compiled"] == 0


def test_another_folder_replaces_what_the_process_has_compiled(runs):
    assert [call["compiled"] for call in runs["second_folder"]] == [1, 0, 1]


@pytest.mark.parametrize(
    ("run", "features"),
    [
        (
            "without_helpers",
            ["tracing again with fixed shapes", "compiling kernels in threads", "choosing how GEMMs run"],
        ),
        ("failing_hook", ["limiting fusions"]),
    ],
)
def test_a_feature_that_fails_is_reported_and_the_rest_of_the_recipe_is_served(runs, run, features):
    assert [re.search("compile: (.*) failed on PyTorch", miss)[1] for miss in runs[run]["misses"]] == features
    assert kernels(runs[run]) == kernels(runs["tuned"]) and runs[run]["difference"] < 1e-5


def test_if_serving_fails_inductor_compiles_as_usual_and_farm_says_so_once(runs):
    first, second = runs["failing_compilation"], runs["failing_again"]
    (miss,) = first["misses"]
    assert "it has moved" in miss and second["misses"] == []
    assert kernels(first) == kernels(second) == kernels(runs["plain"]) and first["difference"] < 1e-5
    assert "MissError" in runs["failing_strictly"]["error"]


def test_a_folder_cannot_set_other_options(runs):
    assert "unknown setting 'cpp.cxx'" in runs["foreign_option"]["error"]


def test_a_failed_program_leaves_the_earlier_pull(user):
    before = PulledFolder(user.folder / "winners").digest
    failed = user("pull-database", "--out", "winners", "--artifacts-from", "false", status=1)
    assert "false exited with status 1" in failed.stderr
    assert PulledFolder(user.folder / "winners").digest == before
