"""Fits a model: an ensemble predicts the landscape between the measured shapes, and a small tree is grown on that."""

import math
import random
from collections import defaultdict

import numpy as np
from threadpoolctl import threadpool_limits

from farm.canonical import Json, canonical
from farm.learning.ensemble import Teacher
from farm.learning.features import Features
from farm.learning.slowdowns import Landscape
from farm.learning.tree import Examples, grow
from farm.runtime.heuristics.features import is_number
from farm.runtime.heuristics.model import Model, nodes

MOST_LEAVES, MAX_SLOWDOWN = 32, 1.25

_CONTENDERS = 256
_IMAGINED = 600
_MEASURED_SHARE = 0.25  # of the weight, against the imagined shapes


def fit(landscape: Landscape, most_leaves: int = MOST_LEAVES, max_slowdown: float = MAX_SLOWDOWN) -> Model:
    landscape = landscape.with_configs(_contenders(landscape))
    with threadpool_limits(1):  # the problems are small, and the result must not depend on the machine
        features = Features(landscape)
        teacher = Teacher(landscape, features)
        imagined, shares = _imagined(landscape.contexts, features.sizes)
        guessed = teacher.opinions(imagined)
        known = np.broadcast_to(teacher.completed, (len(guessed), *teacher.completed.shape))
        opinions = np.concatenate([known, guessed], axis=1)
        weights = [_MEASURED_SHARE / len(landscape.contexts)] * len(landscape.contexts)
        weights += [(1 - _MEASURED_SHARE) * share for share in shares]
        questions, answers = features.questions(landscape.contexts + imagined, opinions.mean(axis=0).argmin(axis=1))
        tree = grow(Examples(questions, answers, opinions, np.array(weights)), most_leaves)
    leaves = [node for node in nodes(tree) if "ranking" in node]
    overall = teacher.completed.mean(axis=0)
    used = sorted({index for leaf in leaves for index in leaf["ranking"]}, key=lambda index: (overall[index], index))
    for leaf in leaves:
        leaf["ranking"] = [used.index(index) for index in leaf["ranking"]]
    return Model([landscape.configs[index] for index in used], tree, _regions(landscape.contexts), max_slowdown)


def _contenders(landscape: Landscape) -> np.ndarray:
    """The configs that place best at some shape, or overall."""
    table = np.vstack([np.nan_to_num(landscape.loss, nan=np.inf), landscape.mean_loss()])
    places = np.where(np.isfinite(table), table.argsort(axis=1, kind="stable").argsort(axis=1), np.inf).min(axis=0)
    best = np.lexsort((landscape.mean_loss(), places))[:_CONTENDERS]
    return np.sort(best[np.isfinite(places[best])])


def _imagined(contexts: list[Json], sizes: list[str]) -> tuple[list[Json], list[float]]:
    """Shapes and their weights. Half mix the measured sizes, as real models do; the others lie between them."""
    rng = random.Random(0)
    seen = {size: sorted({context[size] for context in contexts}) for size in sizes}
    twins = {size: _twins(contexts, size) for size in sizes}
    imagined = defaultdict(list)
    for number in range(_IMAGINED):
        context = dict(rng.choice(contexts))
        for size, values in seen.items():
            step = _common_power_of_two([rng.choice(values)], most=128)
            anywhere = step * round(math.exp(rng.uniform(math.log(values[0]), math.log(values[-1]))) / step)
            drawn = min(max(anywhere, values[0]), values[-1]) if number % 2 else rng.choice(values)
            context |= dict.fromkeys(twins[size], drawn)
        imagined[canonical(context)].append(context)
    return [same[0] for same in imagined.values()], [len(same) / _IMAGINED for same in imagined.values()]


def _twins(contexts: list[Json], size: str) -> list[str]:
    """The size, and the strides that always equal it."""
    return [name for name in contexts[0] if all(context.get(name) == context[size] for context in contexts)]


def _regions(contexts: list[Json]) -> list[Json]:
    """The range of each number, for each combination of categories."""
    groups = defaultdict(list)
    for context in contexts:
        groups[canonical({name: [] if is_number(value) else value for name, value in context.items()})].append(context)
    regions = []
    for _, members in sorted(groups.items()):
        numbers = {name: [each[name] for each in members] for name, value in members[0].items() if is_number(value)}
        when = {name: value for name, value in members[0].items() if name not in numbers}
        ranges = {name: [min(values), max(values), _common_power_of_two(values)] for name, values in numbers.items()}
        regions.append({"when": when, "ranges": ranges})
    return regions


def _common_power_of_two(values: list[float], most: int = 1 << 16) -> int:
    return math.gcd(most, *map(int, values))
