"""Tests capturing again into a campaign that exists, with made-up launches."""

import json

import pytest
import yaml

from farm.campaign.document import read_value
from farm.campaign.recapture import keep_edits
from farm.runtime.capture.campaign import write_campaign
from farm.runtime.capture.logs import MergedLog, SampledLaunch


@pytest.fixture
def out(tmp_path):
    (tmp_path / "campaigns").mkdir()
    return tmp_path / "campaigns" / "app.yaml"


@pytest.fixture
def capture(out, tmp_path):
    """Returns a function that captures `kernel=[size, ...]`, with launches of new contents, and returns the report."""
    (program := tmp_path / "kernels.py").write_text("first")
    runs = iter(range(1, 100))

    def run(is_whole=True, hardware="interpreter", keep=keep_edits, jit=(), **kernels):
        launches, count = MergedLog(), next(runs)
        launches.jit.update(jit)
        for name, sizes in kernels.items():
            home = {"file": str(program), "module": "kernels", "name": name, "index": 0, "script": False}
            launch = {"function": name, "home": home, "buffers": [], "modules": {str(program): str(tmp_path)}}
            for size in sizes:
                sample = launch | {"shape": {"N": size}, "args": [count]}
                launches.samples.append(SampledLaunch(sample, hardware, size, count))
        return "\n".join(write_campaign(launches, tmp_path, out, is_whole, keep))

    return run


def entries(out):
    return {entry.get("name", "own"): entry for entry in read_value(out.read_text())["workloads"]}


def counts(out):
    """Returns each launch's count, which is the number of the capture that made it, by kernel and size."""
    found = {name: entry.get("launches", []) for name, entry in entries(out).items()}
    assert all((out.parent / launch["file"]).exists() for launches in found.values() for launch in launches)
    return {name: {launch["shape"]["N"]: launch["count"] for launch in found[name]} for name in found}


def replace(out, old, new):
    assert old in out.read_text()
    out.write_text(out.read_text().replace(old, new, 1))


def test_an_unedited_campaign_is_replaced(capture, out):
    capture(a=[1], b=[1])
    capture(b=[2], c=[1], keep=None)
    assert counts(out) == {"b": {2: 2}, "c": {1: 2}}


def test_edits_and_comments_outlive_every_later_capture(capture, out):
    capture(a=[1, 2, 3], b=[1], gone=[1], noted=[1], unwanted=[1], jit=["plain"])
    text = out.read_text()
    text = text[: text.index('  - triton: "app.capture/code/kernels.py:unwanted"')]
    out.write_text("".join(line for line in text.splitlines(True) if '"N": 3' not in line))
    edits = {
        'name: "app"\n': "# for the nightly job\nname: nightly   # renamed\nbudget: {trials: 064}\n",
        '    name: "a"\n': '    name: "a"\n    space: {BLOCK:[16, 32]}  # small\n',
        '.json"}\n': '.json"}  # decode\n',
        '    name: "b"\n    weight: 1\n': '    name: "b"\n    weight: 50\n',
        '    name: "noted"\n': '    name: "noted"  # only in training\n',
    }
    for old, new in edits.items():
        replace(out, old, new)
    out.write_text(out.read_text() + "  - {op: dense, shapes: [{m: 1, n: 2, k: 3}]}\n\n# the end")
    for run in (2, 3):
        assert "edits kept" in capture(a=[1, 3, 4], b=[1], unwanted=[1], new=[5], jit=["other"])
        assert counts(out) == {"a": {1: run, 4: run}, "b": {1: run}, "noted": {1: 1}, "own": {}, "new": {5: run}}
        assert all(new in out.read_text() for new in edits.values())
        assert out.read_text().endswith("\n\n# the end\n")
        assert "kernel other" in out.read_text() and "kernel plain" not in out.read_text()


@pytest.mark.parametrize(
    "save",
    [
        yaml.safe_dump,
        json.dumps,
        lambda value: yaml.safe_dump(value, default_flow_style=None, indent=4),
        lambda value: "\ufeff---\r\n" + yaml.safe_dump(value, sort_keys=False).replace("\n", "\r\n"),
    ],
)
def test_a_campaign_that_a_script_saved_again_is_updated(capture, out, save):
    capture(a=[1, 2], b=[1], c=[1])
    value = read_value(out.read_text())
    value["workloads"][0]["space"] = "auto"
    out.write_bytes(save(value).encode())
    capture(a=[2, 3], c=[1], d=[1], hardware="cuda-h100-sm90")
    assert counts(out) == {"a": {2: 2, 3: 2}, "c": {1: 2}, "d": {1: 2}}
    assert (entries(out)["a"]["space"], entries(out)["a"]["weight"]) == ("auto", 4)
    assert read_value(out.read_text())["hardware"] == ["cuda-h100-sm90"]


def test_what_was_deleted_stays_out_after_a_capture_that_lacks_it(capture, out):
    capture(a=[1, 2], b=[1], c=[1])
    value = read_value(out.read_text())
    del value["workloads"][1], value["workloads"][0]["launches"][1]
    out.write_text(yaml.safe_dump(value))
    capture(a=[1])
    capture(a=[1, 2], b=[1], c=[1])
    assert counts(out) == {"a": {1: 3}, "c": {1: 3}} and entries(out)["a"]["weight"] == 6


def test_chosen_hardware_stays_and_holds_for_new_entries(capture, out):
    capture(a=[1])
    replace(out, "[interpreter]", "cuda")
    capture(a=[1], b=[1])
    assert read_value(out.read_text())["hardware"] == "cuda" and "hardware" not in entries(out)["b"]


@pytest.mark.parametrize("workloads", ["\n- op: dense\n", " [{op: dense}]\n", " []  # none yet\n", "\n"])
def test_a_capture_is_added_to_a_campaign_written_by_hand(capture, out, workloads):
    out.write_text(f"hardware: cpu  # mine\nworkloads:{workloads}budget: {{trials: 3}}\n")
    for run in (1, 2):
        capture(a=[1])
        assert counts(out) == ({"own": {}} if "dense" in workloads else {}) | {"a": {1: run}}
        assert entries(out)["a"]["hardware"] == ["interpreter"]
        assert out.read_text().startswith("hardware: cpu  # mine\n") and out.read_text().endswith("{trials: 3}\n")


def test_a_campaign_with_no_copy_of_its_capture_is_refreshed(capture, out):
    capture(a=[1, 2], b=[1])
    (out.with_suffix(".capture") / "app.yaml.json").unlink()
    replace(out, '"a"\n', '"a"\n    space: auto\n')
    capture(a=[2, 3])
    assert counts(out) == {"a": {2: 2, 3: 2}, "b": {1: 1}} and entries(out)["a"]["space"] == "auto"


@pytest.mark.parametrize("comment", ["", "# mine\n"])
def test_a_failed_program_only_adds(capture, out, comment):
    capture(a=[1, 2], b=[1])
    out.write_text(before := comment + out.read_text())
    assert "stays as it was" in capture(is_whole=False, jit=["plain"]) and out.read_text() == before
    capture(a=[1, 3], is_whole=False)
    assert counts(out) == {"a": {1: 1, 2: 1, 3: 3}, "b": {1: 1}}


@pytest.mark.parametrize(
    ("text", "keep"),
    [
        ("workloads: [\n", keep_edits),
        ("apiVersion: v1\n", keep_edits),
        ("x-all: &all [{op: dense}]\nworkloads: *all\n", keep_edits),
        ("workloads: []\n", None),
    ],
)
def test_a_file_that_cannot_take_the_capture_stays_and_the_capture_goes_beside_it(capture, out, text, keep):
    out.write_text(text)
    for run in (1, 2):
        assert "app.new.yaml" in capture(a=[1], keep=keep)
        assert (out.read_text(), counts(out.with_name("app.new.yaml"))) == (text, {"a": {1: run}})


def test_a_copy_of_the_programs_code_follows_it_until_it_is_edited(capture, out, tmp_path):
    copy = out.with_suffix(".capture") / "code" / "kernels.py"
    capture(a=[1])
    (tmp_path / "kernels.py").write_text("second")
    capture(a=[1])
    assert copy.read_text() == "second"
    copy.write_text("mine")
    assert f"kept {copy}" in capture(a=[1]) and copy.read_text() == "mine"
