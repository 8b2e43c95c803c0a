"""The ask/tell search: which configs to measure next."""

import math
import random
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from farm.tuners.space.config import Config, ConfigKey, Context, Group, Observation, Value, distinct, key_of
from farm.tuners.space.space import Space

if TYPE_CHECKING:
    from farm.tuners.space.surrogate import Surrogate

_SCORED = 2048  # a space up to this size is scored whole; a larger one by a sample and the leaders' neighbours
_COVERING = 12  # observations before a cold model is asked
_LEADERS = 6
_MUTANTS = 64  # per leader


class Search:
    """Proposes the configs of a space, each at most once.

    `first` comes first, in order, even where it is outside the space. A space that fits `budget` (all trials, earlier
    ones included) is then listed, and any other is ranked by a model, which `related` groups start warm; `context`
    describes this task in their terms. The caller stops at the budget.

    Proposals depend only on the arguments, the observations and what is pending, so observing a history resumes it.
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
        return next(iter(_fastest_first(self._observed.values())), None)

    def propose(self, count: int) -> list[Config]:
        """The next `count` configs, pending until observed or released. Fewer means that the space has ended."""
        batch = self._untried(self._first)[: max(count, 0)]
        if len(batch) < count:
            batch += self._choose(count - len(batch), batch)
        self._pending.update((key_of(config), config) for config in batch)
        return [dict(config) for config in batch]

    def observe(self, config: Config, microseconds: float | None) -> None:
        """Record the time of any config, proposed or not, or None if it failed. A later word replaces an earlier."""
        if microseconds is not None and not _is_time(microseconds):
            raise ValueError(f"the time of {config} must be positive and finite, or None, not {microseconds}")
        self.release(config)
        self._observed[key_of(config)] = (dict(config), microseconds)

    def release(self, config: Config) -> None:
        """Take back a proposal that will not be measured, so that it can be proposed again."""
        self._pending.pop(key_of(config), None)

    def _choose(self, count: int, chosen: list[Config]) -> list[Config]:
        rng = random.Random(f"{self._seed}/{len(self._observed)}/{len(self._pending)}")
        tried = len(self._observed) + len(self._pending) + len(chosen)
        listing = self._space.listing()
        if listing is not None and self._budget is not None and len(listing) <= self._budget:
            untried = self._untried(listing, chosen)
            if tried + len(untried) <= self._budget:
                # Shuffled, so that a run cut short by its time limit has still seen all regions.
                return rng.sample(untried, min(count, len(untried)))

        candidates = self._untried(self._sample, chosen)
        if listing is None or len(listing) > _SCORED:
            if len(candidates) < max(count, _SCORED // 2):
                candidates = self._untried(self._space.sample(tried + count + _SCORED, rng), chosen)
            candidates = self._untried([*candidates, *self._space.members(self._near_leaders(rng))], chosen)
        if len(candidates) <= count:
            return candidates
        observations = sorted(self._observed.values(), key=lambda observation: repr(sorted(observation[0].items())))
        pending = [*self._pending.values(), *chosen]
        seed = rng.getrandbits(32)
        if not self._related and (len(observations) < _COVERING or not self.best):
            return self._cover(candidates, count, [*(config for config, _ in observations), *pending], seed)
        return self._surrogate.choose(candidates, count, observations, pending, seed=seed)

    def _cover(self, candidates: list[Config], count: int, tried: list[Config], seed: int) -> list[Config]:
        import numpy as np

        from farm.tuners.space.batches import cover
        from farm.tuners.space.encoding import Encoding

        features = Encoding(self._examples)([*tried, *candidates])
        rows = cover(features[len(tried) :], features[: len(tried)], count, np.random.default_rng(seed))
        return [candidates[row] for row in rows]

    def _untried(self, configs: Iterable[Config], chosen: Iterable[Config] = ()) -> list[Config]:
        tried = {*self._observed, *self._pending, *map(key_of, chosen)}
        return list({key: config for config in configs if (key := key_of(config)) not in tried}.values())

    def _near_leaders(self, rng: random.Random) -> list[Config]:
        """The best configs here and in related groups, and what a change of one to three knobs makes of them."""
        values = self._space.values
        leaders = [config for config, _ in _fastest_first(self._observed.values())[:_LEADERS]]
        related = self._surrogate.related_winners if self._related and self._sample else []
        # Another toolchain's winner may have knobs that this space lacks, or lack some.
        winners = [{name: winner.get(name, value) for name, value in self._sample[-1].items()} for winner in related]
        near = [*related, *winners]
        for leader in distinct([*leaders, *winners])[:_LEADERS]:
            names = [name for name in values if name in leader and len(values[name]) > 1]
            for name in names:
                near += [leader | {name: value} for value in _nearest(values[name], leader[name], 8, rng)]
            for _ in range(_MUTANTS):
                changed = rng.sample(names, min(len(names), rng.choice((2, 2, 3))))
                near.append(leader | {n: rng.choice(_nearest(values[n], leader[n], 2, rng)) for n in changed})
        return near

    @cached_property
    def _sample(self) -> list[Config]:
        return self._space.sample(_SCORED, random.Random(self._seed))

    @cached_property
    def _surrogate(self) -> "Surrogate":
        from farm.tuners.space.surrogate import Surrogate  # SciPy is slow to import, and an opening needs none

        related = [
            Group(group.context, [(config, t) for config, t in group.observations if t is None or _is_time(t)])
            for group in self._related
        ]
        return Surrogate(self._examples, self._context, related, self._seed % 2**32)

    @cached_property
    def _examples(self) -> list[Config]:
        """Between them, they show every value of every knob."""
        base = self._sample[-1] if self._sample else {}
        return [*self._sample, *(base | {name: v} for name, values in self._space.values.items() for v in values)]


def _is_time(microseconds: float | None) -> bool:
    return microseconds is not None and 0 < microseconds < math.inf


def _fastest_first(observations: Iterable[Observation]) -> list[tuple[Config, float]]:
    return sorted(((config, time) for config, time in observations if time is not None), key=lambda pair: pair[1])


def _nearest(options: list[Value], value: Value, count: int, rng: random.Random) -> list[Value]:
    """About `count` other options: the closest numbers on both sides, and any of the values that have no order."""
    others = [option for option in options if option != value]
    if not isinstance(value, int | float):
        return rng.sample(others, min(count, len(others)))
    numbers = sorted(option for option in others if isinstance(option, int | float))
    above = sum(number < value for number in numbers)
    unordered = [option for option in others if not isinstance(option, int | float)]
    return [*numbers[max(above - count // 2, 0) : above + count // 2], *unordered]
