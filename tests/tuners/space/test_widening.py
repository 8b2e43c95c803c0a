"""Tests which values `space: auto` adds to a kernel's own configs."""

import pytest

from farm.tuners.space import Space, widen


@pytest.mark.parametrize(
    ("name", "own", "widened"),
    [
        ("BLOCK", [64, 256], [32, 64, 128, 256, 512]),
        ("BLOCK", [64, 96], [32, 64, 96, 128]),
        ("BLOCK", [32, 64, None], [16, 32, 64, 128, None]),
        ("SPLIT", [1, 2, 4], [1, 2, 4, 8]),
        ("CHUNK", [64, 64], [64]),
        ("MODE", [0, 1, 2, 4], [0, 1, 2, 4]),
        ("MODE", [1, 2], [1, 2]),
        ("MODE", [1, 2, 3, 4], [1, 2, 3, 4]),
        ("EVEN", [True, False], [True, False]),
        ("ORDER", ["row", "col"], ["row", "col"]),
        ("SCALE", [4.0, 8.0], [4.0, 8.0]),
        ("num_warps", [4, 4], [2, 4, 8]),
        ("num_warps", [1, 32], [1, 2, 4, 8, 16, 32]),
        ("num_stages", [3, 3], [2, 3, 4, 5]),
        ("num_stages", [0, 1], [0, 1, 2, 3]),
        ("num_ctas", [1, 4], [1, 4]),
        ("maxnreg", [128, 168, None], [128, 168, None]),
    ],
)
def test_values_of_one_knob(name, own, widened):
    assert widen([{name: value, "other": str(index)} for index, value in enumerate(own)])[name] == widened


def test_a_lone_config_has_its_sizes_widened():
    assert widen([{"BLOCK": 128, "MODE": 2, "HEAD": 80}]) == {"BLOCK": [64, 128, 256], "MODE": [2], "HEAD": [80]}


def test_the_authors_configs_stay_in_the_space():
    own = [{"BLOCK": 64, "num_warps": 4}, {"BLOCK": 128, "num_warps": 8, "maxnreg": 128}]
    space = Space(widen(own), own)
    assert space.members(own) == own
    assert space.size == 4 * 4 + 1
