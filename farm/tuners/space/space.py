"""Represents a set of configs, which may be far too large to list."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice

from farm.tuners.space.config import Config, ConfigKey, Context, Value, distinct, key_of, values_by_name
from farm.tuners.space.constraint import Constraint

_MAX_LISTED = 20_000
_MAX_STEPS = 300_000  # the knob values that one listing or sampling may try, which takes some tenths of a second
_STEPS_PER_DRAW = 2_000
_SAMPLING_ROUNDS = 16


class Space:
    """Holds the product of `knobs` and the listed `configs`, less what `constraints` and `prune` rule out.

    Constraints name knobs and `context` values. One that names a knob which a config lacks does not apply to that
    config. `prune` takes a list of configs and returns those to keep. It sees the whole space at once where that can be
    listed, and parts of it otherwise. `values` has every value of each knob, from the product and the listed configs
    alike.
    """

    def __init__(
        self,
        knobs: Mapping[str, Sequence[Value]] | None = None,
        configs: Iterable[Config] = (),
        *,
        constraints: Iterable[str] = (),
        context: Context | None = None,
        prune: Callable[[list[Config]], Iterable[Config]] | None = None,
    ) -> None:
        self._knobs = {name: _checked_values(name, values) for name, values in (knobs or {}).items()}
        configs = [{name: _checked_values(name, [value])[0] for name, value in config.items()} for config in configs]
        self._configs = {key_of(config): config for config in configs}
        self.values = values_by_name([*({n: v} for n, values in self._knobs.items() for v in values), *configs])
        self._context = {name: value for name, value in (context or {}).items() if name not in self.values}
        self._constraints = [Constraint(text) for text in constraints]
        for constraint in self._constraints:
            constraint.check_names([*self.values, *self._context])
        self._prune = prune
        self._levels = self._plan_walk()

    @property
    def size(self) -> int:
        """Counts the configs before constraints and pruning."""
        product = math.prod(map(len, self._knobs.values())) if self._knobs else 0
        return product + sum(not self._in_product(config) for config in self._configs.values())

    def listing(self) -> list[Config] | None:
        """Returns every config, or None if there are too many to list."""
        return None if self._listing is None else list(self._listing.values())

    def members(self, configs: Iterable[Config]) -> list[Config]:
        """Returns those of `configs` that are in the space, each once."""
        configs = distinct(configs)
        if self._listing is not None:
            return [config for config in configs if key_of(config) in self._listing]
        configs = [c for c in configs if (self._in_product(c) or key_of(c) in self._configs) and self._satisfies(c)]
        if not self._prune:
            return configs
        # Pruning functions often keep something rather than return nothing, so give them good configs to keep.
        kept = set(map(key_of, self._pruned(distinct([*self._kept_by_prune, *configs]))))
        return [config for config in configs if key_of(config) in kept]

    def sample(self, count: int, rng: random.Random) -> list[Config]:
        """Returns up to `count` distinct configs at random.

        A quarter of the places are reserved for the listed configs, which a large product would otherwise crowd out.
        """
        if self._listing is None:
            found = self._draw_pruned(count, rng, self.members)
        else:
            found = rng.sample(list(self._listing.values()), min(count, len(self._listing)))
        listed = self.members(self._configs.values())
        rng.shuffle(listed)
        return distinct([*listed[: count // 4], *found, *listed])[:count]

    @cached_property
    def _listing(self) -> dict[ConfigKey, Config] | None:
        """Lists the space by key, or returns None if it has too many configs or walking it takes too many steps."""
        steps = iter(range(_MAX_STEPS))
        product = list(islice(self._walk(steps), _MAX_LISTED + 1))
        if len(product) > _MAX_LISTED or next(steps, None) is None:
            return None
        configs = distinct([*filter(self._satisfies, self._configs.values()), *product])
        return {key_of(config): config for config in self._pruned(configs)}

    @cached_property
    def _kept_by_prune(self) -> list[Config]:
        """Returns a few configs that `prune` keeps when it is given a wide choice."""
        return self._draw_pruned(256, random.Random(0), self._pruned)[:16]

    def _draw_pruned(
        self, count: int, rng: random.Random, keep: Callable[[list[Config]], list[Config]]
    ) -> list[Config]:
        """Draws random configs that meet the constraints, until `keep` has passed `count` or the steps run out."""
        steps = iter(range(_MAX_STEPS))
        found: list[Config] = []
        for _ in range(_SAMPLING_ROUNDS):
            draws = (next(self._walk(islice(steps, _STEPS_PER_DRAW), rng), None) for _ in range(count + 64))
            found = distinct([*found, *keep(distinct(filter(None, draws)))])
            if len(found) >= count or next(steps, None) is None:
                break
        return found

    def _plan_walk(self) -> list[tuple[str, list[Constraint]]]:
        """Orders the knobs so that constraints are decided early, and pairs each with the constraints it decides."""
        applicable = [c for c in self._constraints if c.names <= {*self._knobs, *self._context}]
        applicable.sort(key=lambda constraint: len(constraint.names))
        constrained = [name for constraint in applicable for name in self._knobs if name in constraint.names]
        bound = set(self._context)
        levels = []
        for name in dict.fromkeys([*constrained, *self._knobs]):
            bound.add(name)
            levels.append((name, [constraint for constraint in applicable if constraint.names <= bound]))
            applicable = [constraint for constraint in applicable if not constraint.names <= bound]
        return levels

    def _walk(self, steps: Iterator[int], rng: random.Random | None = None) -> Iterator[Config]:
        """Yields the configs of the product that meet the constraints, by backtracking in order or at random.

        Each value that it tries takes one item from `steps`, and the walk ends when they run out.
        """
        scope = dict(self._context)

        def descend(depth: int) -> Iterator[Config]:
            name, constraints = self._levels[depth]
            for value, _ in zip(_shuffled(self._knobs[name], rng) if rng else self._knobs[name], steps, strict=False):
                scope[name] = value
                if constraints and not all(constraint.holds(scope) for constraint in constraints):
                    continue
                if depth + 1 < len(self._levels):
                    yield from descend(depth + 1)
                else:
                    yield {knob: scope[knob] for knob in self._knobs}

        return descend(0) if self._levels else iter(())

    def _in_product(self, config: Config) -> bool:
        if not self._knobs or config.keys() != self._knobs.keys():
            return False
        return all(config[name] in values for name, values in self._knobs.items())

    def _satisfies(self, config: Config) -> bool:
        scope = self._context | config
        return all(constraint.holds(scope) for constraint in self._constraints if scope.keys() >= constraint.names)

    def _pruned(self, configs: list[Config]) -> list[Config]:
        """Returns the configs that `prune` keeps. It is given copies, so it can neither change nor add any."""
        if not self._prune or not configs:
            return configs
        kept = set(map(key_of, self._prune([dict(config) for config in configs])))
        return [config for config in configs if key_of(config) in kept]


def _shuffled(values: list[Value], rng: random.Random) -> Iterator[Value]:
    """Yields the values in random order, lazily, because a draw seldom needs more than the first."""
    values = list(values)
    while values:
        yield values.pop(int(rng.random() * len(values)))


def _checked_values(name: str, values: Sequence[Value]) -> list[Value]:
    """Returns a knob's distinct values. Raises ValueError unless they are a non-empty list of scalars, without NaN."""
    if isinstance(values, str) or not isinstance(values, Sequence) or not values:
        raise ValueError(f"knob {name}: expected a list of at least one value, not {values!r}")
    for value in values:
        if not isinstance(value, Value) or value != value:
            raise ValueError(f"knob {name}: {value!r} is not a number, boolean, string or None")
    return list(dict.fromkeys(values))
