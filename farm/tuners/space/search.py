"""Decides which configs of a space to measure next, through an ask/tell interface."""

import math
import random
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from farm.tuners.space.config import Config, ConfigKey, Context, Group, Observation, Value, distinct, key_of
from farm.tuners.space.space import Space

if TYPE_CHECKING:
    from farm.tuners.space.surrogate import Surrogate

_MAX_SCORED = 2048  # of a larger space, the model scores only a sample and the neighbours of the best configs
_INITIAL_DESIGN = 12  # observations before a search with no related groups uses its model
_PARENTS = 6  # the best configs, whose neighbours are scored
_MUTATIONS = 64  # random changes of two or three knobs, for each parent


class Search:
    """Proposes the configs of a space, each at most once.

    The configs in `first` come first, in order, even if they are outside the space. If the whole space fits `budget`,
    which counts earlier trials too, the rest follow in random order. Otherwise a surrogate model chooses them.
    `related` groups give that model a warm start, and `context` describes this task in their terms. The caller stops at
    the budget.

    Proposals depend only on the arguments, the observations and what is pending, so observing a history resumes a
    search.
    """

    def __init__(
        self,
        space: Space,
        *,
        budget: int | None = None,
        first: Iterable[Config] = (),
        context: Context | None = None,
        related: Iterable[Group] = (),
        seed: int = 0,
    ) -> None:
        self._space = space
        self._budget = budget
        self._first = distinct(map(dict, first))
        self._context = dict(context or {})
        self._related = [group for group in related if any(_is_time(time) for _, time in group.observations)]
        self._seed = seed
        self._observed: dict[ConfigKey, Observation] = {}
        self._pending: dict[ConfigKey, Config] = {}

    @property
    def best(self) -> tuple[Config, float] | None:
        """Returns the fastest config so far and its time, or None if none has run."""
        return next(iter(_fastest_first(self._observed.values())), None)

    def propose(self, count: int) -> list[Config]:
        """Returns the next `count` configs, which are pending until observed. Fewer means that no more are left."""
        batch = self._untried(self._first)[: max(count, 0)]
        if len(batch) < count:
            batch += self._choose(count - len(batch), batch)
        self._pending.update((key_of(config), config) for config in batch)
        return [dict(config) for config in batch]

    def observe(self, config: Config, microseconds: float | None) -> None:
        """Records the time of any config, proposed or not, or None if it failed. It replaces an earlier time."""
        if microseconds is not None and not _is_time(microseconds):
            raise ValueError(f"the time of {config} must be positive and finite, or None, not {microseconds}")
        self._pending.pop(key_of(config), None)
        self._observed[key_of(config)] = (dict(config), microseconds)

    def _choose(self, count: int, chosen: list[Config]) -> list[Config]:
        """Returns up to `count` untried configs of the space, to follow those already `chosen` for this batch."""
        rng = random.Random(f"{self._seed}/{len(self._observed)}/{len(self._pending)}")
        tried = len(self._observed) + len(self._pending) + len(chosen)
        listing = self._space.listing()
        if listing is not None and self._budget is not None and len(listing) <= self._budget:
            untried = self._untried(listing, chosen)
            if tried + len(untried) <= self._budget:
                # Shuffled, so that a run cut short by its time limit has still seen all regions.
                return rng.sample(untried, min(count, len(untried)))

        candidates = self._untried(self._sample, chosen)
        if listing is None or len(listing) > _MAX_SCORED:
            if len(candidates) < max(count, _MAX_SCORED // 2):
                candidates = self._untried(self._space.sample(tried + count + _MAX_SCORED, rng), chosen)
            candidates = self._untried([*candidates, *self._space.members(self._neighbours_of_best(rng))], chosen)
        if len(candidates) <= count:
            return candidates
        # Sorted by config, so that the order in which results arrived does not matter.
        observations = sorted(self._observed.values(), key=lambda observation: repr(sorted(observation[0].items())))
        pending = [*self._pending.values(), *chosen]
        seed = rng.getrandbits(32)
        if not self._related and (len(observations) < _INITIAL_DESIGN or not self.best):
            return self._initial_design(candidates, count, [*(config for config, _ in observations), *pending], seed)
        return self._surrogate.choose(candidates, count, observations, pending, seed=seed)

    def _initial_design(self, candidates: list[Config], count: int, tried: list[Config], seed: int) -> list[Config]:
        """Returns candidates that are spread over the space, for when there is too little to fit a model to."""
        import numpy as np

        from farm.tuners.space.batches import space_filling_rows
        from farm.tuners.space.encoding import Encoding

        features = Encoding(self._examples)([*tried, *candidates])
        rows = space_filling_rows(features[len(tried) :], features[: len(tried)], count, np.random.default_rng(seed))
        return [candidates[row] for row in rows]

    def _untried(self, configs: Iterable[Config], chosen: Iterable[Config] = ()) -> list[Config]:
        """Returns the distinct configs that are not observed, pending or in `chosen`."""
        tried = {*self._observed, *self._pending, *map(key_of, chosen)}
        return list({key: config for config in configs if (key := key_of(config)) not in tried}.values())

    def _neighbours_of_best(self, rng: random.Random) -> list[Config]:
        """Returns the related groups' winners, and the best configs with one to three knobs changed.

        Some of these may lie outside the space.
        """
        values = self._space.values
        best = [config for config, _ in _fastest_first(self._observed.values())[:_PARENTS]]
        related = self._surrogate.related_winners if self._related and self._sample else []
        # Another toolchain's winner may have knobs that this space lacks, or lack some.
        winners = [{name: winner.get(name, value) for name, value in self._sample[-1].items()} for winner in related]
        near = [*related, *winners]
        for parent in distinct([*best, *winners])[:_PARENTS]:
            names = [name for name in values if name in parent and len(values[name]) > 1]
            for name in names:
                near += [parent | {name: value} for value in _nearest_values(values[name], parent[name], 8, rng)]
            for _ in range(_MUTATIONS):
                changed = rng.sample(names, min(len(names), rng.choice((2, 2, 3))))
                change = {name: rng.choice(_nearest_values(values[name], parent[name], 2, rng)) for name in changed}
                near.append(parent | change)
        return near

    @cached_property
    def _sample(self) -> list[Config]:
        return self._space.sample(_MAX_SCORED, random.Random(self._seed))

    @cached_property
    def _surrogate(self) -> "Surrogate":
        from farm.tuners.space.surrogate import Surrogate  # SciPy is slow to import; early batches need none

        related = [
            Group(group.context, [(config, t) for config, t in group.observations if t is None or _is_time(t)])
            for group in self._related
        ]
        return Surrogate(self._examples, self._context, related, self._seed % 2**32)

    @cached_property
    def _examples(self) -> list[Config]:
        """Returns configs that between them show every value of every knob, from which an encoding takes its scales."""
        base = self._sample[-1] if self._sample else {}
        return [*self._sample, *(base | {name: v} for name, values in self._space.values.items() for v in values)]


def _is_time(microseconds: float | None) -> bool:
    return microseconds is not None and 0 < microseconds < math.inf


def _fastest_first(observations: Iterable[Observation]) -> list[tuple[Config, float]]:
    return sorted(((config, time) for config, time in observations if time is not None), key=lambda pair: pair[1])


def _nearest_values(options: list[Value], value: Value, count: int, rng: random.Random) -> list[Value]:
    """Returns about `count` options other than `value`.

    For a number they are the closest numbers on both sides, and all options that are not numbers. For any other value
    they are drawn at random.
    """
    others = [option for option in options if option != value]
    if not isinstance(value, int | float):
        return rng.sample(others, min(count, len(others)))
    numbers = sorted(option for option in others if isinstance(option, int | float))
    above = sum(number < value for number in numbers)
    unordered = [option for option in others if not isinstance(option, int | float)]
    return [*numbers[max(above - count // 2, 0) : above + count // 2], *unordered]
