"""A set of configs, which may be far too large to list."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice

from farm.tuners.space.config import Config, ConfigKey, Context, Value, distinct, key_of, values_by_name
from farm.tuners.space.constraint import Constraint

_MAX_LISTED = 20_000
_MAX_STEPS = 300_000  # values tried by one listing or one sampling: some tenths of a second
_STEPS_PER_DRAW = 2_000
_SAMPLING_ROUNDS = 16


class Space:
    """The product of `knobs` together with the listed `configs`, less what `constraints` and `prune` rule out.

    Constraints name knobs and `context` values; one that names a knob which a config lacks does not apply to that
    config. `prune` takes a list of configs and returns those to keep. It sees the whole space at once where that can
    be listed, and parts of it otherwise.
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
        self._knobs = {name: _checked(name, values) for name, values in (knobs or {}).items()}
        configs = [{name: _checked(name, [value])[0] for name, value in config.items()} for config in configs]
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
        """The number of configs before constraints and pruning."""
        product = math.prod(map(len, self._knobs.values())) if self._knobs else 0
        return product + sum(not self._in_product(config) for config in self._configs.values())

    def __contains__(self, config: Config) -> bool:
        return bool(self.members([config]))

    def listing(self) -> list[Config] | None:
        """Every config, or None if there are too many to list."""
        return None if self._listing is None else list(self._listing.values())

    def members(self, configs: Iterable[Config]) -> list[Config]:
        """Those of `configs` that are in the space, each once."""
        configs = distinct(configs)
        if self._listing is not None:
            return [config for config in configs if key_of(config) in self._listing]
        configs = [c for c in configs if (self._in_product(c) or key_of(c) in self._configs) and self._satisfies(c)]
        if not self._prune:
            return configs
        # Pruning functions often keep something rather than return nothing, so give them good configs to keep.
        kept = set(map(key_of, self._pruned(distinct([*self._survivors, *configs]))))
        return [config for config in configs if key_of(config) in kept]

    def sample(self, count: int, rng: random.Random) -> list[Config]:
        """Up to `count` distinct configs at random. Listed ones get a share that a large product cannot dilute."""
        if self._listing is None:
            found = self._draw_pruned(count, rng, self.members)
        else:
            found = rng.sample(list(self._listing.values()), min(count, len(self._listing)))
        listed = self.members(self._configs.values())
        rng.shuffle(listed)
        return distinct([*listed[: count // 4], *found, *listed])[:count]

    @cached_property
    def _listing(self) -> dict[ConfigKey, Config] | None:
        steps = iter(range(_MAX_STEPS))
        product = list(islice(self._walk(steps), _MAX_LISTED + 1))
        if len(product) > _MAX_LISTED or next(steps, None) is None:
            return None
        configs = distinct([*filter(self._satisfies, self._configs.values()), *product])
        return {key_of(config): config for config in self._pruned(configs)}

    @cached_property
    def _survivors(self) -> list[Config]:
        return self._draw_pruned(256, random.Random(0), self._pruned)[:16]

    def _draw_pruned(
        self, count: int, rng: random.Random, keep: Callable[[list[Config]], list[Config]]
    ) -> list[Config]:
        steps = iter(range(_MAX_STEPS))
        found: list[Config] = []
        for _ in range(_SAMPLING_ROUNDS):
            draws = (next(self._walk(islice(steps, _STEPS_PER_DRAW), rng), None) for _ in range(count + 64))
            found = distinct([*found, *keep(distinct(filter(None, draws)))])
            if len(found) >= count or next(steps, None) is None:
                break
        return found

    def _plan_walk(self) -> list[tuple[str, list[Constraint]]]:
        """Order the knobs so that each constraint is decided early, and pair each with the constraints it decides."""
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
        """Backtrack through the product, in order or at random, until `steps` runs out."""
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
        if not self._prune or not configs:
            return configs
        kept = set(map(key_of, self._prune([dict(config) for config in configs])))
        return [config for config in configs if key_of(config) in kept]


def _shuffled(values: list[Value], rng: random.Random) -> Iterator[Value]:
    """Lazy, because a draw seldom needs more than the first value."""
    values = list(values)
    while values:
        yield values.pop(int(rng.random() * len(values)))


def _checked(name: str, values: Sequence[Value]) -> list[Value]:
    if isinstance(values, str) or not isinstance(values, Sequence) or not values:
        raise ValueError(f"knob {name}: expected a list of at least one value, not {values!r}")
    for value in values:
        if not isinstance(value, Value) or value != value:
            raise ValueError(f"knob {name}: {value!r} is not a number, boolean, string or None")
    return list(dict.fromkeys(values))
