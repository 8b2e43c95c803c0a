"""Tests `farm diff`."""

from tests.support.records import CPU, final, workload


def test_diff_of_toolchains_tells_regressions_from_noise(command, home_store):
    new_times = {"slower": 12.0, "faster": 8.0, "close": 10.3, "noisy": 12.0, "new": 10.0}
    old = [final({1: 10.0}, name) for name in ("slower", "faster", "close", "noisy", "lost")]
    new = [final({1: time}, name, toolchain={"compiler": "2.0"}) for name, time in new_times.items()]
    new[3]["finalists"][0]["samples"] = [8.0, 12.0, 16.0]
    home_store.add(old + new, map(workload, [*new_times, "lost"]))
    result = command("diff", "compiler=1.0", "compiler=2", "--json")
    kinds = {change["workload"]: change["verdict"] for change in result.json}
    assert kinds == {name: name for name in ("slower", "faster", "new", "lost")} | {"close": "same", "noisy": "same"}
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


def test_diff_credits_no_change_that_the_device_explains(command, home_store):
    def baseline(name, time):
        return {"baseline": {"name": name, "microseconds": time, "samples": [time] * 3}}

    cases = {  # what the old and the new final have, beside 10 and 7 microseconds
        "quicker host": ({}, baseline("torch", 70.0)),
        "busy before": ({"slowdown": 1.5}, {}),
        "quicker compiler": (baseline("stock", 10.0), baseline("stock", 7.0)),
    }
    for name, (old, new) in cases.items():
        finals = [final({1: 10.0}, name, **old), final({2: 7.0}, name, toolchain={"compiler": "2.0"}, **new)]
        home_store.add(finals, [workload(name)])
    for sides, verdict in ((("compiler=1", "compiler=2"), "faster"), (("compiler=2", "compiler=1"), "slower")):
        kinds = {change["workload"]: change["verdict"] for change in command("diff", *sides, "--json").json}
        assert kinds == {"quicker host": "changed", "busy before": "changed", "quicker compiler": verdict}
    assert command("diff", "compiler=1", "compiler=2").out.count("%") == 1
