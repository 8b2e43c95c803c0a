"""Tests that a GEMM's choice which may not be served is not pulled inside a model's recipe."""

import pytest

import farm
from farm.canonical import digest
from tests.support.records import GPU, final, revocation, trial, workload

GEMM = digest("mm")
RECIPES = [{"gemms": {GEMM: {"BLOCK": 1}}}, {"gemms": {GEMM: {"BLOCK": 2}}}, {}]
TASK = {"tuner": "inductor", "hardware": GPU}


@pytest.mark.parametrize(
    ("withdrawals", "served"),
    [
        ([], 0),
        ([revocation(workload=GEMM, candidate=digest({"BLOCK": 1}))], 1),
        ([revocation(workload=GEMM, candidate=digest({"BLOCK": 1}), hardware="cuda-imaginary-sm990")], 0),
        ([trial(1, name="mm", **TASK), revocation(workload=GEMM, candidate=digest({"BLOCK": 2}))], 2),
    ],
)
def test_the_fastest_recipe_with_no_withdrawn_choice_is_pulled(home_store, tmp_path, withdrawals, served):
    model = final({1: 1.0, 2: 2.0, 3: 3.0}, "model", **TASK)
    for finalist, recipe in zip(model["finalists"], RECIPES, strict=True):
        finalist["candidate"] = recipe
    workloads = [workload(name, tuner="inductor") for name in ("mm", "model")]
    home_store.add([final({1: 1.0, 2: 2.0}, "mm", **TASK), model, *withdrawals], workloads)
    pulled = farm.pull(tmp_path / "winners", hardware=GPU, toolchain="newest")
    (section,) = pulled.folder.sections()
    assert [each.candidate for each in section.winners if each.workload["name"] == "model"] == [RECIPES[served]]
    assert any("revoked or wrong" in note for note in pulled.notes) == (served > 0)
