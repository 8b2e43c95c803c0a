"""Tests fitting and validating a model, and the Python that is generated from it."""

import itertools
import json
import math
import random
import xml.etree.ElementTree as ElementTree
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.search_replay import read_timings
from farm.learning.codegen import picture, python_source
from farm.learning.distill import fit
from farm.learning.slowdowns import SlowdownMatrix
from farm.learning.tree import TreeTrainingData, grow
from farm.learning.validation import ShapeScore, beats_fixed, best_fixed_regret, score_shapes, summarise
from farm.runtime.heuristics.features import FUNCTIONS
from farm.runtime.heuristics.model import HeuristicModel
from farm.runtime.heuristics.subjects import Subject
from farm.tuners.space import Group
from tests.support.heuristics import heuristic_record, one_leaf

RECORDED = Path(__file__).parents[2] / "benchmarks" / "data" / "h100-matmul-landscape.csv.gz"


def tiled_kernel_times(rng, dtype):
    """Returns the times of a made-up kernel at a random shape, with some missing and some failed.

    Each tile wastes its overhang and has a fixed cost, and the wide dtype is faster with more warps.
    """
    shape = {"height": 2 ** rng.randint(3, 9), "width": rng.randint(16, 4096), "dtype": dtype}
    observations = []
    for tall, wide, warps in itertools.product((8, 32, 128), (16, 128, 1024), (4, 8)):
        tiles = math.ceil(shape["height"] / tall) * math.ceil(shape["width"] / wide)
        time = math.ceil(tiles / 108) * (tall * wide + 2000) * (1 if (warps == 8) == (dtype == "wide") else 1.3)
        if rng.random() < 0.85:
            observations.append(({"p": tall, "q": wide, "warps": warps}, None if tall * wide > 1e5 else time))
    return Group(shape, observations)


@pytest.fixture(scope="module")
def matrices():
    """Returns a matrix to train on, and one of other shapes to test on."""
    rng = random.Random(0)
    return [
        SlowdownMatrix.from_groups([tiled_kernel_times(rng, dtype) for dtype in ("narrow", "wide") * count])
        for count in (20, 10)
    ]


@pytest.fixture(scope="module")
def model(matrices):
    return fit(matrices[0])


def emitted(model):
    """Returns the function that `farm learn --emit-python` would write for the model."""
    namespace = {}
    exec(python_source([heuristic_record(Subject("triton", "", "kernel"), "interpreter", {}, model)]), namespace)
    return namespace["kernel_configs"]


def test_it_learns_a_kernel_with_meaningless_knob_names_and_missing_times(matrices, model):
    assert summarise(list(score_shapes(model, matrices[1])))["top_1"] < 1.1
    assert best_fixed_regret(matrices[1]) > 1.3


@pytest.mark.slow
def test_it_learns_the_recorded_matmul():
    whole = SlowdownMatrix.from_groups(read_timings(RECORDED, 3))
    held_out = np.array([2, 4, 7])
    trained = fit(whole.with_shapes(np.setdiff1d(np.arange(len(whole.contexts)), held_out)))
    found = summarise(list(score_shapes(trained, whole.with_shapes(held_out))))
    assert found["top_1"] <= 1.06 and found["top_5"] <= 1.03


def test_a_leaf_minimises_slowdown_and_not_the_count_of_wrong_answers():
    usually_best, never_bad = [0, 0, 0, 2], [0.01, 0.01, 0.01, 0]
    predictions = np.array([usually_best, never_bad]).T[None]
    assert grow(TreeTrainingData([], np.zeros((4, 0)), predictions, np.full(4, 0.25)), 8)["ranking"] == [1, 0]


def test_a_gain_that_one_lucky_shape_explains_does_not_beat_the_fixed_config():
    matrix = SlowdownMatrix([{}] * 8, [{}], np.array([[0.9]] + [[0.0]] * 7))
    assert not beats_fixed([ShapeScore(loss, 0, True, True) for loss in [0] + [0.05] * 7], matrix)
    matrix = SlowdownMatrix([{}] * 8, [{}], np.array([[0.2]] * 4 + [[0.0]] * 4))
    assert beats_fixed([ShapeScore(0.01, 0, True, True)] * 8, matrix)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"width": 5000}, "width=5000 is outside"),
        ({"height": 0}, "height=0 is outside"),
        ({"width": None}, "width=None is outside"),
        ({"dtype": "other"}, "dtype=other"),
        ({"depth": 3}, "not trained on"),
    ],
)
def test_it_is_unsure_outside_what_it_was_trained_on(model, change, reason):
    shape = {"height": 64, "width": 1000, "dtype": "wide"}
    model = replace(model, max_slowdown=9)
    assert len(model.predict(shape, 3).configs) == 3
    configs, unsure, _ = model.predict(shape | change)
    assert configs == [] and reason in unsure


def test_it_is_unsure_where_it_expects_to_be_slow():
    model = one_leaf([{"BLOCK": 1}], {}, {"n": [1, 9, 1]}, slowdown=1.3)
    assert "1.30" in model.predict({"n": 5}).unsure
    assert emitted(model)(n=5) == []


def test_the_emitted_function_agrees_with_the_stored_model(model):
    function, rng = emitted(model), random.Random(1)
    stored = HeuristicModel(**json.loads(json.dumps(vars(model))))
    shapes = [{"height": rng.randint(1, 600), "width": rng.randint(1, 4500), "dtype": "wide"} for _ in range(300)]
    answers = [function(**shape) for shape in shapes]
    assert answers == [stored.predict(shape, 10).configs for shape in shapes]
    assert [] in answers and len({str(answer) for answer in answers}) > 3


SPLITS = {
    "value": (["m"], 40),
    "is": (["lambda", None], 0),
    "product": (["m", "n"], 1500),
    "ratio": (["m", "n"], 1.5),
    "divisible": (["n", 8], 0),
    "intensity": (["m", "n"], 20),
    "waves": ([{"m": 8, "n": 16}, 10], 2),
    "fill": ([{"m": 8, "n": 16}, 10], 0.8),
}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_every_feature_is_emitted_as_it_is_evaluated(kind):
    arguments, threshold = SPLITS[kind]
    low, high = ({"ranking": [index], "slowdown": 1} for index in (0, 1))
    tree = {"feature": [kind, *arguments], "threshold": threshold, "low": low, "high": high}
    regions = [{"when": {"lambda": value}, "ranges": {"m": [1, 99, 1], "n": [1, 99, 1]}} for value in (None, "<x>")]
    model = HeuristicModel([{"side": "low"}, {"side": "high"}], tree, regions, 1.25)
    function, cases = emitted(model), list(itertools.product((3, 30, 90), (8, 45, 96), (None, "<x>")))
    answers = [function(m=m, n=n, lambda_=value) for m, n, value in cases]
    assert answers == [model.predict({"m": m, "n": n, "lambda": value}).configs for m, n, value in cases]
    assert len({str(answer) for answer in answers}) == 2
    drawn = ElementTree.fromstring(picture(heuristic_record(Subject("triton", "", "<k>"), "interpreter", {}, model)))
    assert "side=high" in "".join(drawn.itertext())
