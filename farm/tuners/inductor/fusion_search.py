"""Searches a model's recipes greedily, in generations. Each trial compiles the whole model, so there are few."""

import math
import statistics
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, chain, islice

from farm.canonical import canonical, digest
from farm.records.types import Candidate, Trial
from farm.runtime.inductor.gemms import ATEN
from farm.runtime.inductor.recipes import Recipe
from farm.tuners.inductor.moves import Move, applied, ranked_moves, with_attention_winners
from farm.tuners.inductor.rounds import RoundSearcher
from farm.tuners.inductor.tasks import most_trials
from farm.tuners.protocol import Knowledge, Task

_GAIN = 0.995  # a move is combined with others only if it brings the time below this fraction
_FIRST_GENERATION = 2 / 3  # its share of the remaining trials; the others build on its results
_SMALLEST_GENERATION = 4


class FusionSearcher(RoundSearcher):
    """Tries single moves on the defaults, then all that gained at once, then more moves on the fastest recipes."""

    def __init__(self, task: Task, knowledge: Knowledge) -> None:
        super().__init__()
        self._limit = most_trials(task, knowledge.budget)
        moves = chain.from_iterable(map(ranked_moves, task.spaces))
        self._moves = list({canonical(move): move for move in moves}.values())
        self._stock = list(task.stock)
        self._tuned = partial(with_attention_winners, space=task.spaces[0])
        self._starts = list(map(self._tuned, task.stock))
        self._seeds = [self._tuned(seed) for seed in knowledge.seeds if self._is_usable(seed)]
        self._results: dict[str, tuple[Candidate, float]] = {}
        self.observe(knowledge.trials)

    def _next_round(self) -> list[Candidate]:
        left = self._limit - len(self._results)
        size = min(left, max(_SMALLEST_GENERATION, math.ceil(left * _FIRST_GENERATION)))
        return list(islice(self._untried(), max(0, size)))

    def observe(self, trials: list[Trial]) -> None:
        for trial in trials:
            key = digest(trial["candidate"])
            self._pending.discard(key)
            self._results[key] = (trial["candidate"], min(trial["samples"], default=math.inf))

    def _untried(self) -> Iterator[Candidate]:
        seen = set(self._results)
        for candidate in self._in_order_of_promise():
            if (key := digest(candidate)) not in seen and _is_distinct(candidate):
                seen.add(key)
                yield candidate

    def _in_order_of_promise(self) -> Iterator[Candidate]:
        """Yields the stock and the seeds, combinations of the moves that gained, and then single moves."""
        yield from self._starts[:1]
        yield from self._stock
        yield from self._starts
        yield from self._seeds
        ranked = sorted(self._results.values(), key=lambda result: result[1])
        fastest = [candidate for candidate, time in ranked if time < math.inf] or self._starts
        effects = sorted(((self._effect(move), move) for move in self._moves), key=lambda pair: pair[0])
        gains = _compatible([move for effect, move in effects if effect < _GAIN])
        yield from reversed(list(accumulate(gains, applied, initial=fastest[0])))
        for recipe in fastest:
            yield from (applied(recipe, move) for _, move in effects)

    def _effect(self, move: Move) -> float:
        """Returns the median time with a move over the time without. An unmeasured one ranks behind any gain."""
        ratios = []
        for key, (candidate, time) in self._results.items():
            moved = digest(applied(candidate, move))
            if moved != key and moved in self._results and time < math.inf:
                ratios.append(self._results[moved][1] / time)
        return statistics.median(ratios) if ratios else _GAIN

    def _is_usable(self, seed: Candidate) -> bool:
        """Says whether a seed's GEMM choices are still on offer. One may be revoked, or of another toolchain."""
        try:
            gemms, attention = Recipe.of(seed).gemms, Recipe.of(seed).attention
        except ValueError:
            return False
        if not attention.keys() <= self._starts[0].get("attention", {}).keys():
            return False
        offered = [each.get("gemms", {}) for each in (*self._stock, *self._moves)]
        return all(any(each.get(key, ATEN) == choice for each in offered) for key, choice in gemms.items())


def _compatible(moves: list[Move]) -> list[Move]:
    """Drops each move that would undo a setting of an earlier one."""
    kept: list[Move] = []
    for move in moves:
        settings = [each["settings"] for each in kept]
        if all(earlier.get(name, value) == value for earlier in settings for name, value in move["settings"].items()):
            kept.append(move)
    return kept


def _is_distinct(candidate: Candidate) -> bool:
    """Says whether a recipe can give new code. Settings for templates change nothing in a recipe with no template."""
    about_templates = ("epilogue_fusion", "prologue_fusion")
    return "gemms" in candidate or not any(name.startswith(about_templates) for name in candidate.get("settings", ()))
