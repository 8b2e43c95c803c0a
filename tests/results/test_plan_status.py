"""Tests what `farm plan` says is already tuned."""

import json

from tests.support.records import CPU, GPU, final, workload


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
