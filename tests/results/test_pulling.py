"""Tests which winners `farm pull-database` writes, and what it says about the rest."""

import pytest

import farm
from farm.database.store import open_store
from farm.hardware.cpu import cpu_class, usable_cores
from farm.runtime.folder import PulledFolder
from tests.support.records import CPU, GPU, final, revocation, trial, workload

HERE = cpu_class(1).name
ELSEWHERE = "cuda-imaginary-sm990"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "pulled"


@pytest.fixture
def pull(command, home_store, out):
    home_store.add([], [workload(), workload("conv")])
    return lambda *options: command("pull-database", "--out", out, *options)


def blocks(out):
    """Returns the BLOCK of each winner in a pulled folder, by class."""
    sections = PulledFolder(out).sections()
    return {each.hardware.name: sorted(winner.candidate["BLOCK"] for winner in each.winners) for each in sections}


def test_the_default_is_this_machine_at_every_thread_count_that_fits(pull, home_store, out, monkeypatch):
    most = len(usable_cores())
    classes = [HERE, cpu_class(most).name, cpu_class(most + 1).name, ELSEWHERE, "interpreter"]
    home_store.add([final({1: 5.0}, hardware=name) for name in classes] + [trial(2, 1.0, "conv", hardware=HERE)])
    result = pull()
    assert result.status == 0 and "left out 1 provisional" in result.err
    assert blocks(out) == {name: [1] for name in classes[:2]}
    served = PulledFolder(out).sections()[0]
    assert (served.fields, served.winners[0].baseline) == ({"exported": 1}, ("torch", 100.0))
    assert (out / HERE / "toy" / "sources.json").read_text() == '["dense"]'
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert {section["hardware"] for section in pull("--json").json["sections"]} == {*classes[:2], "interpreter"}


def test_hardware_takes_selectors_and_exact_classes(pull, home_store, out):
    home_store.add([final({1: 5.0}, hardware=name) for name in (CPU, GPU, ELSEWHERE, "interpreter")])
    result = pull("--hardware", "AVX2", "--hardware", GPU, "--hardware", "avx512")
    assert set(blocks(out)) == {CPU, GPU}
    assert "nothing was pulled for avx512" in result.err


def test_another_toolchain_is_served_only_when_asked_for(pull, home_store, out):
    versions = {1: "3.6.0", 2: "3.60"}
    home_store.add(
        [final({block: 5.0}, hardware=HERE, toolchain={"compiler": each}) for block, each in versions.items()]
    )
    result = pull()
    assert result.status == 1 and not out.exists()
    assert "tuned with compiler 3.6.0; this machine has compiler 1.0" in result.err
    assert pull("--toolchain", "compiler=3.6").status == 0 and blocks(out) == {HERE: [1]}
    assert pull("--toolchain", "newest").status == 0 and blocks(out) == {HERE: [2]}
    home_store.add([final({3: 5.0}, hardware=HERE, time=1.0)])
    assert pull().status == 0 and blocks(out) == {HERE: [3]}
    assert "tuned with compiler 1.0; --toolchain asks for compiler 3.1" in pull("--toolchain", "compiler=3.1").err
    assert pull("--toolchain", "compilre=3.6").status == 2


def test_finding_nothing_lists_what_exists_and_keeps_the_old_folder(pull, home_store, out):
    home_store.add([final({1: 5.0}, hardware=ELSEWHERE)])
    pull("--hardware", "cuda")
    result = pull()
    assert result.status == 1 and f"{ELSEWHERE}/toy (compiler 1.0): 1 won" in result.err
    assert blocks(out) == {ELSEWHERE: [1]}


def test_a_pull_with_no_database_creates_nothing(command, own_home, out):
    assert command("pull-database", "--out", out).status == 1
    assert command("pull-database", "--out", out, "--from", f"sqlite:///{own_home}/farm.db").status == 2
    assert not own_home.exists() and not out.exists()


def test_a_class_is_accepted_only_if_its_code_can_run(pull, home_store, out):
    home_store.add([final({1: 5.0})])
    assert pull("--hardware", "cpu-icelake_server-avx512-8t", "--accept-class", CPU).status == 0
    assert [each.name for each in PulledFolder(out).accepted] == [CPU]
    refused = pull("--hardware", "cpu-old-base-8t", "--accept-class", CPU)
    assert refused.status == 2 and "needs instructions" in refused.err
    assert [pull("--accept-class", name).status for name in (ELSEWHERE, "interpreter", "cpu")] == [2, 2, 2]


def test_stock_only_serves_the_best_stock_finalist(pull, home_store, out):
    home_store.add(
        [final({1: 5.0, 2: 6.0, 3: 7.0}, stock=[2, 3], hardware=HERE), final({4: 5.0}, "conv", hardware=HERE)]
    )
    result = pull("--stock-only", "toy")
    assert blocks(out) == {HERE: [2]} and "conv m=128" in result.err
    assert PulledFolder(out).sections()[0].winners[0].microseconds == 6.0


def test_a_winner_of_a_disturbed_final_is_named(pull, home_store):
    home_store.add([final({1: 5.0}, hardware=HERE, slowdown=2.5), final({4: 5.0}, "conv", hardware=HERE)])
    (note,) = pull().err.splitlines()
    assert "dense m=128" in note and "busy device" in note


def test_another_tools_format_is_written_and_checksummed(pull, home_store, out):
    home_store.add([final({4: 5.0}, "conv", hardware=HERE)])
    assert [pull("--format", name).status for name in ("lines", "typo")] == [1, 2]
    home_store.add([final({7: 5.0}, hardware=HERE)])
    pull("--format", "lines")
    assert PulledFolder(out).files[f"{HERE}/lines/M=128,shape=[1,2].txt"] == b"7"


def test_a_definition_that_is_missing_or_damaged_is_reported(pull, home_store, out):
    home_store.add([final({1: 5.0}, hardware=HERE), final({2: 5.0}, "lost", hardware=HERE)])
    assert "lacks its definition" in pull().err
    home_store.add([], [workload("lost", definition={})])
    result = pull()
    assert result.status == 1 and "cannot export" in result.err
    assert blocks(out) == {HERE: [1]}


def test_the_python_function_pulls_from_either_database(command, store, database_url, out):
    store.add([final({1: 5.0})], [workload()])
    pulled = farm.pull(out, source=database_url, hardware=CPU, toolchain={"compiler": "1.0"})
    assert pulled.folder.digest == PulledFolder(out).digest and not pulled.notes
    assert "127.0.0.1" not in (out / "manifest.json").read_text()


def test_a_folder_does_not_keep_its_last_winner_once_that_is_revoked(pull, home_store, out, tmp_path):
    home_store.add([won := final({1: 5.0}, hardware=HERE)])
    pull()
    home_store.add([revocation(records=[won["id"]])])
    open_store(str(tmp_path / "other.db"), create=True).close()
    for elsewhere in (["--hardware", GPU], ["--from", tmp_path / "other.db"]):
        assert pull(*elsewhere).status == 1 and blocks(out) == {HERE: [1]}
    result = pull()
    assert result.status == 0 and "no winner is left" in result.err and blocks(out) == {}
