"""The terms on which the two sides run."""

import os

import pytest

from farm.comparison.running import Program
from farm.comparison.turns import run_in_turns
from farm.errors import FarmError
from farm.runtime.activation import Activation
from farm.runtime.folder import write_folder


@pytest.fixture
def compare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    winners = Activation(str(write_folder("winners", []).path), "stock")
    return lambda script, rounds=2: run_in_turns(Program(["sh", "-c", script], 60), winners, rounds, print)


def test_the_sides_alternate_and_the_stock_side_writes_the_programs_files_last(compare, tmp_path, monkeypatch):
    monkeypatch.setenv("FARM_APPLY", "as under `farm run`")
    compare('if [ "$FARM_APPLY" ]; then printf F; else printf s; fi >> order', rounds=4)
    assert (tmp_path / "order").read_text() == "Fs" + "sFFs" * 2


@pytest.mark.parametrize("variable", ["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "FARM_CACHE_DIR"])
def test_each_side_starts_with_an_empty_cache_that_only_it_fills(compare, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, str(tmp_path / "mine"))
    turns = compare(f"mkdir -p ${variable}; cd ${variable}; echo $(ls | wc -l) $PWD; touch $$")
    for runs in turns.sides:
        assert [run.output.split()[0] for run in runs] == ["0", "1", "2"]
        assert not os.path.exists(runs[0].output.split()[1])
    assert not (tmp_path / "mine").exists()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("exit 3", "status 3 without the winners"),
        ('[ -z "$FARM_APPLY" ]', "with the winners, but works without them"),
        ("mkdir results", "(?s)must be able to run repeatedly.*File exists"),
        ("echo >> runs; [ $(wc -l < runs) -lt 4 ]", "with the winners, although its first run worked"),
    ],
)
def test_a_failure_says_whether_the_winners_are_to_blame(compare, script, message):
    with pytest.raises(FarmError, match=message):
        compare(script)
