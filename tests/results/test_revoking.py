"""show, plan, diff and revoke."""

import json

import pytest

from farm.canonical import digest
from tests.support.records import CPU, GPU, TOOLCHAIN, final, trial, workload


@pytest.fixture
def revoke(command, monkeypatch):
    """Leaves the revocation in the outbox; the tracking tests follow it from there."""
    monkeypatch.setattr("farm.cli.changes._publish", lambda *_: None)
    return lambda *options: command("revoke", *options)


def shown(command, *options):
    return [row["candidate"]["BLOCK"] for row in command("show", "--json", *options).json]


def test_show_gives_the_documented_fields(command, home_store):
    home_store.add([trial(1, 4.0), trial(2), final({1: 5.0}), trial(3, 7.0, "conv")])
    provisional, won = command("show", "--json").json
    assert won == {
        "workload": "dense",
        "tuner": "toy",
        "hardware": CPU,
        "shape": {"m": 128},
        "candidate": {"BLOCK": 1},
        "microseconds": 5.0,
        "baseline_microseconds": 100.0,
        "trials": 2,
        "check": "reference",
        "provisional": False,
        "roofline": None,
        "options": {},
        "aliases": [],
        "workload_key": digest("dense"),
        "toolchain": TOOLCHAIN,
    }
    assert (provisional["provisional"], provisional["baseline_microseconds"]) == (True, None)
    assert command("show", "--json", "--workload", "d*", "--hardware", "avx2", "--shape", "m=128").json == [won]
    assert command("show", "--json", "--campaign", "other").json == []
    assert "did you mean 'nightly'" in command("show", "--campaign", "nigthly").err
    assert command("show", "--hardware", "tpu").status == 2


def test_a_shared_task_answers_to_the_name_and_shape_of_every_entry(command, revoke, store):
    aliases = [{"name": "dense", "shape": {"m": 128}}, {"name": "q_proj", "shape": {"tokens": 128}}]
    store.add([final({1: 5.0, 2: 6.0}), final({3: 5.0}, "conv")], [workload(aliases=aliases), workload("conv")])
    there = ["--database", store.database.url.render_as_string(hide_password=False)]
    for options in (["--workload", "q_proj"], ["--workload", "q_*"], ["--shape", "tokens=128"]):
        assert [(row["workload"], row["aliases"]) for row in command("show", "--json", *options, *there).json] == [
            ("dense", ["q_proj"])
        ]
    assert "dense, q_proj" in command("show", *there).out
    assert revoke("--workload", "q_proj", *there).status == 0
    assert shown(command, *there) == [3, 2]


def test_one_operator_in_two_dtypes_is_told_apart(command, revoke, home_store):
    for dtype in ("float16", "float32"):
        operator = {"dtype": dtype, "bias": True, "activation": "relu"}
        both = {"name": "dense"}
        home_store.add(
            [final({1: 5.0, 2: 6.0}, dtype) | both], [workload(dtype, definition={"operator": operator}) | both]
        )
    ambiguous = revoke("--workload", "dense")
    for text in (command("show").out, ambiguous.err):
        assert "float16+bias+relu" in text and "float32+bias+relu" in text
    revoke("--workload", "dense", "--shape", "dtype=float16")
    assert [shown(command, "--shape", f"dtype={dtype}") for dtype in ("float16", "float32")] == [[2], [1]]


def test_plan_says_on_which_of_an_entrys_own_classes_it_is_tuned(command, home_store, tmp_path):
    named = {"tuner": "metaschedule", "shape": {"m": 4, "n": 8}}
    aliases = [{"name": "scores", "shape": named["shape"]}]
    finals = [final({1: 5.0}, "softmax", hardware=name, **named) for name in (CPU, GPU)]
    home_store.add(finals, [workload("softmax", aliases=aliases, **named)])
    settings = [{}, {"name": "scores"}, {"hardware": "cuda"}, {"hardware": "cpu", "threads": 2}, {"name": "other"}]
    entries = [{"op": "softmax", "shapes": named["shape"], **each} for each in settings]
    (tmp_path / "c.yaml").write_text(json.dumps({"workloads": entries}))
    planned = command("plan", tmp_path / "c.yaml", "--json").json
    assert [each["tuned_on"] for each in planned] == [[CPU, GPU], [CPU, GPU], [GPU], [], []]


def test_show_creates_no_database(command, own_home):
    assert command("show", "--json").json == []
    assert command("show", "--database", own_home / "typo.db").status == 2
    assert not own_home.exists()


def test_an_explanation_says_when_where_and_who_came_next(command, home_store):
    home_store.add([trial(3), final({1: 5.0, 2: 6.0}, stock=[2], time=86400.0)])
    text = command("show", "--explain").out
    for fact in ("1970-01-02", "node-a, cores 0-3", "1 wrong", f"{digest({'BLOCK': 2})[:12]} (stock)", "+20.0%"):
        assert fact in text
    assert len(command("show", "--explain", "--json").json[0]["ranking"]) == 2


@pytest.mark.parametrize("tasks", [1, 301])
def test_users_text_stays_text(command, home_store, tasks):
    home_store.add([final({1: 5.0}, f"[bold]:smile:[/x]\x1b[2J{number}") for number in range(tasks)])
    for options in ([], ["--explain", "--workload", "*J0"]):
        assert r"[bold]:smile:[/x]\x1b[2J0" in command("show", *options).out


def test_revoking_a_winner_serves_the_runner_up_on_that_class_alone(command, revoke, home_store):
    home_store.add([final({1: 5.0, 2: 6.0, 3: 7.0}, hardware=name) for name in (CPU, GPU)])
    ambiguous = revoke("--workload", "dense")
    assert ambiguous.status == 2 and GPU in ambiguous.err
    assert revoke("--workload", "dense", "--hardware", "cpu", "--dry-run").status == 0
    assert shown(command) == [1, 1]
    revoke("--workload", "dense", "--hardware", "cpu")
    assert shown(command) == [2, 1]
    revoke("--candidate", digest({"BLOCK": 2})[:8], "--everywhere")
    revoke("--workload", "dense", "--hardware", "cuda")
    assert shown(command) == [3, 3]


def test_revoking_a_node_spares_what_it_measures_later(command, revoke, home_store):
    home_store.add([final({1: 5.0}, node="bad", time=1e9), final({2: 5.0}, node="bad")])
    assert "1 of the records" in revoke("--node", "bad", "--since", "2010-01-01").out
    assert shown(command) == [1]
    home_store.add([later := final({3: 5.0}, node="bad")])
    assert shown(command) == [3]
    revoke("--record", later["id"])
    assert shown(command) == [1]


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--hardware cpu",
        "--node typo",
        "--node node-a --until 2001-01-01",
        "--node node-a --since yesterday",
        "--node node-a --workload dense",
        "--record typo",
        "--workload typo",
        "--workload dense --candidate 8",
    ],
)
def test_a_revocation_must_name_something(revoke, home_store, options):
    home_store.add([final({1: 5.0})])
    assert revoke(*options.split()).status == 2
    assert not home_store.records_of_kind("revocation")


def test_diff_of_toolchains_tells_regressions_from_noise(command, home_store):
    new_times = {"slower": 12.0, "faster": 8.0, "close": 10.3, "noisy": 12.0, "new": 10.0}
    old = [final({1: 10.0}, name) for name in ("slower", "faster", "close", "noisy", "lost")]
    new = [final({1: time}, name, toolchain={"compiler": "2.0"}) for name, time in new_times.items()]
    new[3]["finalists"][0]["samples"] = [8.0, 12.0, 16.0]
    home_store.add(old + new, map(workload, [*new_times, "lost"]))
    result = command("diff", "compiler=1.0", "compiler=2", "--json")
    verdicts = {change["workload"]: change["verdict"] for change in result.json}
    assert verdicts == {name: name for name in ("slower", "faster", "new", "lost")} | {"close": "same", "noisy": "same"}
    assert result.status == 1
    assert command("diff", "compiler=1.0", "compiler=3").status == 2


def test_diff_of_pulls_exits_1_only_for_slower_code(command, home_store, tmp_path):
    for name, times in {"old": {1: 10.0}, "retimed": {1: 12.0}, "worse": {2: 12.0}}.items():
        home_store.add([final(times)], [workload()])
        command("pull-database", "--out", tmp_path / name, "--hardware", CPU)
    old, retimed, worse = (tmp_path / name for name in ("old", "retimed", "worse"))
    result = command("diff", old, worse)
    assert result.status == 1 and "+20.0%" in result.out
    passing = [(old, retimed), (worse, old), (old, worse, "--threshold", 25)]
    assert [command("diff", *arguments).status for arguments in passing] == [0, 0, 0]
