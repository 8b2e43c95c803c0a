"""Tests `farm learn` from trials to a pulled heuristic, and when a model is withheld or left out of a pull."""

import runpy
import subprocess
import sys
from contextlib import closing

import pytest
from mlflow import MlflowClient

import farm
from farm.canonical import digest
from farm.database.store import open_store
from farm.database.task_results import Selection
from farm.learning.training import learn
from farm.records.types import dispute, task_id
from tests.support.heuristics import SIZES, add_trials, kernel_trial, kernel_workload, microseconds
from tests.support.records import revocation


def learned(store):
    (result,) = learn(store, Selection(), max_leaves=32, max_slowdown=1.25)
    return result


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    with closing(open_store(f"sqlite:///{tmp_path_factory.mktemp('learned')}/farm.db", create=True)) as store:
        add_trials(store)
        assert learned(store).problem is None
        return list(store.records())


@pytest.fixture
def trained(home_store, records):
    """Returns a database that holds the made-up kernel's trials and its published model."""
    home_store.add(records, map(kernel_workload, SIZES))
    return home_store


def pulled(tmp_path, **options):
    return farm.pull(tmp_path / "pulled", hardware="interpreter", **options)


def test_a_config_spans_the_sizes_at_which_it_was_checked(records):
    (record,) = (each for each in records if each["kind"] == "heuristic")
    assert record["spans"] == [{"N": [SIZES[0], SIZES[-1]]}] * len(record["model"]["configs"])


@pytest.mark.slow
def test_learn_logs_emits_and_ships_a_model(command, home_store, mlflow_uri, tmp_path):
    add_trials(home_store)
    arguments = ("learn", "--json", "--workload", "scale", "--tracking-uri", mlflow_uri)
    (row,) = command(*arguments, "--emit-python", tmp_path / "choose.py").json
    assert row["published"] and row["regret"] < 1.05 < 1.2 < row["fixed_regret"]

    client = MlflowClient(mlflow_uri)
    experiments = [each.experiment_id for each in client.search_experiments()]
    (run,) = client.search_runs(experiments, "tags.`farm.kind` = 'heuristic'")
    assert all(run.data.metrics[name] == row[name] for name in ("regret", "worst", "coverage"))
    assert "tree.svg" in [artifact.path for artifact in client.list_artifacts(run.info.run_id)]

    assert runpy.run_path(tmp_path / "choose.py")["scale_configs"](N=2000)[0] == {"BLOCK": 512}
    folder = pulled(tmp_path, source=mlflow_uri).folder.path
    program = (
        "import sys, farm\n"
        f"print(farm.load_heuristic({str(folder)!r}, 'scale', hardware='interpreter').predict(N=500).configs)\n"
        "assert not {'numpy', 'sklearn', 'torch', 'triton', 'pydantic'} & set(sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[{'BLOCK': 128}]\n"


def test_unchanged_trials_are_not_learned_again(trained):
    assert learned(trained).run is None
    assert len(trained.records_of_kind("heuristic")) == 1


def test_too_little_data_says_what_to_collect(home_store):
    add_trials(home_store, SIZES[:3])
    result = learned(home_store)
    assert result.record is None and "Collect 5 more" in result.problem and "sample:" in result.problem
    trials = [kernel_trial(n, n + extra, 1.0) for n in SIZES[3:] for extra in (1, 2)]
    home_store.add(trials, map(kernel_workload, SIZES))
    assert "common: 16" in learned(home_store).problem


def test_a_model_no_better_than_a_fixed_config_withdraws_the_one_before(trained, records, tmp_path):
    trained.add([revocation(records=[each["id"] for each in records if each["kind"] == "trial"])])
    add_trials(trained, time=lambda n, block: 10 + block / n)
    assert "no better than the best fixed config" in learned(trained).problem
    assert not any("heuristics" in name for name in pulled(tmp_path).folder.files)


@pytest.mark.parametrize("cause", ["wrong", "revoked config", "revoked trials", "disputed"])
def test_a_model_that_later_records_discredit_is_not_pulled(trained, records, tmp_path, cause):
    assert any("heuristics" in name for name in pulled(tmp_path).folder.files)
    later = {
        "wrong": kernel_trial(SIZES[3], 512, None, toolchain={"triton": "0.1"}),
        "revoked config": revocation(workload=kernel_workload(SIZES[3])["key"], candidate=digest({"BLOCK": 512})),
        "disputed": dispute(task_id(kernel_trial(SIZES[3], 512, 1.0)), "two answers"),
        "revoked trials": revocation(records=[next(each["id"] for each in records if each["kind"] == "trial")]),
    }
    trained.add([later[cause]])
    result = pulled(tmp_path)
    assert not any("heuristics" in name for name in result.folder.files)
    assert any("run `farm learn` again" in note for note in result.notes)


def test_a_config_that_was_ever_wrong_is_never_chosen(home_store):
    add_trials(home_store, time=lambda n, block: None if (n, block) == (SIZES[0], 512) else microseconds(n, block))
    assert {config["BLOCK"] for config in learned(home_store).record["model"]["configs"]} == {32, 128, 2048}


def test_it_is_unsure_on_another_class(trained, tmp_path):
    heuristic = farm.load_heuristic(pulled(tmp_path).folder.path, "scale", hardware="cpu-zen3-avx2-4t")
    assert heuristic.predict(N=500)[:2] == ([], "it was learned on interpreter, not on cpu-zen3-avx2-4t")
    with pytest.raises(farm.InputError, match="not 'n'"):
        heuristic.predict(n=500)
    with pytest.raises(farm.MissError, match="it has scale"):
        farm.load_heuristic(tmp_path / "pulled", "other")
