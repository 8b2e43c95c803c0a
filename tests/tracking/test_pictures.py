"""Tests the labels in a campaign's pictures."""

from farm.tracking.contents import TaskPage
from farm.tracking.pictures import pictures


def test_a_long_task_on_two_classes_gets_two_labels():
    name, metrics = "conv2d " + "channels=128 " * 20, {"speedup": 2.0, "baseline_microseconds": 10.0}
    pages = [TaskPage(f"{name} on {hardware}", metrics, [], [], None) for hardware in ("cpu-a", "cpu-b")]
    (axes,) = dict(pictures(pages))["speedups.png"].axes
    assert sorted(label.get_text().split(":")[0] for label in axes.get_yticklabels()) == ["cpu-a", "cpu-b"]
