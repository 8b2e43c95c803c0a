"""Fits an entry's `space` to one kernel, and searches it."""

from collections import defaultdict
from collections.abc import Callable
from itertools import product
from math import prod

from farm.canonical import Json, canonical, digest
from farm.errors import InputError
from farm.records.types import Candidate, Trial
from farm.tuners.protocol import Knowledge, Task
from farm.tuners.space import Config, Constraint, Group, Search, Space, widen
from farm.tuners.triton.code_knobs import CodeSearch, without
from farm.tuners.triton.constant_knobs import as_candidate, first_guesses, is_ruled_out, with_own_values, wrong_values

Prune = Callable[[list[Config]], list[Config]]

JIT_SPACE = {"num_warps": [1, 2, 4, 8, 16, 32], "num_stages": [1, 2, 3, 4]}

_MAX_LISTED = 4096  # the largest space that `fit_space` writes out config by config
_MAX_IN_ORDER = 32  # more of the kernel's own configs than this are shuffled
_MAX_EXHAUSTIVE = 512  # the largest space that is searched in full when there is no budget
_TRIALS_BEFORE_CODE = 6  # so that the code is changed on a better config than the program's, if one is near
_GUIDED_TRIALS = 96  # what a larger space gets, beyond the kernel's own configs


def fit_space(requested: Json, own: list[Candidate], knobs: set[str] | None, context: Json) -> Json | None:
    """Returns the part of the entry's space that applies to a kernel with these `knobs`, or None if none does.

    Knobs that the space leaves out take the values of the kernel's `own` configs. `knobs` is None for a host function,
    which takes any. `context` holds the other values that constraints may name.
    """

    def applicable(values: Json) -> Json:
        return {name: value for name, value in values.items() if knobs is None or name in knobs}

    named = (widen(own) if requested["auto"] and own else {}) | applicable(requested["knobs"])
    choices = [config for config in map(applicable, requested["configs"]) if config]
    if not named and not choices:
        return None
    configs = _distinct([base | config for config in choices for base in own or [{}]])
    # The own configs' values for the knobs that are not named. They stay together if the result is small enough to
    # list, and otherwise become knobs of the product.
    remainders = _distinct([{name: value for name, value in base.items() if name not in named} for base in own or [{}]])
    if named and 1 < len(remainders) <= _MAX_LISTED / prod(map(len, named.values())):
        configs += [
            remainder | dict(zip(named, row, strict=True))
            for row in product(*named.values())
            for remainder in remainders
        ]
        named = {}
    elif named:
        shared = [name for name in remainders[0] if all(name in remainder for remainder in remainders)]
        named |= {name: list(dict.fromkeys(remainder[name] for remainder in remainders)) for name in shared}
    known = {*named, *context, *(name for config in configs for name in config)}
    constraints = [text for text in requested["constraints"] if Constraint(text).names <= known]
    return {
        "knobs": named,
        "configs": configs,
        "constraints": constraints,
        "context": context,
        "auto": requested["auto"],
    }


def default_trials(space: Json | None, own: list[Candidate]) -> int | None:
    """Returns the trials that a task gets when the campaign has no budget. None means the whole space."""
    if space is None or (not space["auto"] and _space(space).size <= _MAX_EXHAUSTIVE):
        return None
    return len(own) + _GUIDED_TRIALS


def breaks_tie(task: Task, candidate: Candidate) -> bool:
    """Tells whether a candidate differs from the leading shape's tied values, or has some that a follower rejects."""
    return any(
        not case.spec.get("tied", {}).items() <= candidate.items()
        or any(values.items() <= candidate.items() for values in case.spec.get("unusable", ()))
        for case in task.cases
    )


class TritonSearcher:
    """Proposes a task's candidates. The kernel's own configs come first, so that tuning never makes it slower.

    If they outnumber the budget, the search picks among them alone. `platform` names the hardware and toolchain for the
    search's model, and `admit` applies the kernel's pruning.
    """

    def __init__(self, task: Task, knowledge: Knowledge, platform: Json, admit: Prune) -> None:
        self._task, self._knowledge, self._platform, self._admit = task, knowledge, platform, admit
        tied = {name: value for case in task.cases for name, value in case.spec.get("tied", {}).items()}
        own = [config for config in task.stock if not breaks_tie(task, config)]
        self._own = own or _distinct([config | tied for config in task.stock])
        self._fits_budget = knowledge.budget is None or len(self._own) <= knowledge.budget
        self._constants = {name: each for part in task.spaces for name, each in part.get("constants", {}).items()}
        parts = task.spaces if self._fits_budget else ()
        self._parts = [_with_tied_values(_with_all_constants(part, self._constants), tied) for part in parts]
        self._trials: list[Trial] = []  # those that leave the code alone
        self._wrong: set[tuple[str, int]] = set()
        space, code = self._space(), {key: values for part in parts for key, values in part.get("code", {}).items()}
        self._code = CodeSearch(
            code, [seed for seed in knowledge.seeds if _adds_code(seed, code, self._constants, space)]
        )
        self._search = self._new_search(space)
        self.observe(knowledge.trials)

    def propose(self, count: int) -> list[Candidate] | None:
        """Gives changes of the code up to half of the trials, once the kernel's own configs have had theirs."""
        may_change = all(map(self._code.has_tried, self._own))
        is_due = may_change and (len(self._trials) >= _TRIALS_BEFORE_CODE or self._code.has_seeds)
        changed = self._code.propose(min((self._code.lead + count) // 2, count) if is_due else 0)
        try:
            plain = [as_candidate(config, self._constants) for config in self._search.propose(count - len(changed))]
        except ValueError as error:
            raise InputError(f"space: {error}") from error
        self._code.note_proposed(plain)
        changed += self._code.propose(count - len(changed) - len(plain) if may_change else 0)
        return [*plain, *changed] or ([] if self._code.is_waiting or not count else None)

    def observe(self, trials: list[Trial]) -> None:
        """Learns from trials. Once one shows that a constant changes the answer, the search goes on without it."""
        for trial in trials:
            self._code.observe(trial["candidate"], trial["microseconds"])
        trials = [trial for trial in trials if not self._code.code_of(trial["candidate"])]
        self._trials += trials
        if (wrong := wrong_values(self._constants, self._trials)) != self._wrong:
            self._wrong, trials = wrong, self._trials
            self._search = self._new_search(self._space())
        for trial in trials:
            self._search.observe(self._searched(trial["candidate"]), trial["microseconds"])

    def _searched(self, candidate: Candidate) -> Config:
        return with_own_values(candidate, self._constants)

    def _space(self) -> Space:
        def prune(configs: list[Config]) -> list[Config]:
            configs = [config for config in configs if not is_ruled_out(config, self._constants, self._wrong)]
            admitted = self._admit([as_candidate(config, self._constants) for config in configs])
            return [self._searched(each) for each in admitted if not breaks_tie(self._task, each)]

        return _union(self._parts, [*map(self._searched, self._own)], prune)

    def _new_search(self, space: Space) -> Search:
        """Returns a search of the space that has observed nothing, and knows which candidates are under way."""
        knowledge, own = self._knowledge, [*map(self._searched, self._own)]
        pending = [self._searched(each) for each in self._code.pending if not self._code.code_of(each)]
        guesses = [*map(self._searched, knowledge.seeds)]
        guesses += first_guesses(own[0], self._constants) if len(own) == 1 and JIT_SPACE.keys() <= own[0].keys() else []
        related = [trial for trial in knowledge.related if not self._code.code_of(trial["candidate"])]
        search = Search(
            space,
            budget=knowledge.budget,
            first=[*pending, *(_shuffled_if_long(own) if self._fits_budget else own[:1]), *space.members(guesses)],
            context=_context(self._task.workload["shape"]) | self._platform,
            related=_related_groups(related, self._constants),
        )
        search.propose(len(pending))
        return search


def _adds_code(seed: Candidate, code: Json, constants: Json, space: Space) -> bool:
    """Tells whether a seed is a member of the space with some of these changes of the code."""
    rest = without(seed, (name for name, value in seed.items() if value in code.get(name, ())))
    plain = with_own_values(rest, constants)
    return rest != seed and as_candidate(plain, constants) == rest and bool(space.members([plain]))


def _shuffled_if_long(own: list[Config]) -> list[Config]:
    """Shuffles a long list of configs, reproducibly, but keeps the first in place.

    Such lists go from small tiles to large. Shuffled, a good config comes early and cuts the timing of the rest short.
    """
    return own if len(own) <= _MAX_IN_ORDER else [own[0], *sorted(own[1:], key=digest)]


def _space(part: Json, prune: Prune | None = None) -> Space:
    return Space(part["knobs"], part["configs"], constraints=part["constraints"], context=part["context"], prune=prune)


def _with_tied_values(part: Json, tied: Json) -> Json:
    knobs = part["knobs"] and part["knobs"] | {name: [value] for name, value in tied.items()}
    return part | {"knobs": knobs, "configs": [config | tied for config in part["configs"]]}


def _with_all_constants(part: Json, constants: Json) -> Json:
    """Gives one entry's space the program's values for the constants that only other entries search."""
    knobs = part["knobs"] and {name: [constant["own"]] for name, constant in constants.items()} | part["knobs"]
    return part | {"knobs": knobs, "configs": [with_own_values(config, constants) for config in part["configs"]]}


def _union(parts: list[Json], own: list[Config], admit: Prune) -> Space:
    """Returns one space that holds the kernel's own configs and the spaces of all entries.

    Each entry's space keeps its own constraints, and the kernel's own configs are subject to none.
    """
    spaces = [_space(part, admit) for part in parts]
    try:
        listings = [space.listing() for space in spaces]
    except ValueError as error:  # a constraint that cannot be evaluated
        raise InputError(f"space: {error}") from error
    listed = [*own, *(config for listing in listings for config in listing or ())]
    large = [(part, space) for part, space, listing in zip(parts, spaces, listings, strict=True) if listing is None]
    if len(large) == 1 and listed == own:
        return _space(large[0][0] | {"configs": [*own, *large[0][0]["configs"]]}, admit)
    knobs: Json = defaultdict(list)
    for part, _ in large:
        listed += part["configs"]
        for name, values in part["knobs"].items():
            knobs[name] += values
    always = set(map(canonical, own)) | {canonical(config) for listing in listings for config in listing or ()}

    def members(configs: list[Config]) -> list[Config]:
        inside = [config for _, space in large for config in space.members(configs)]
        return inside + [config for config in configs if canonical(config) in always]

    return Space(knobs, listed, prune=members if large else None)


def _context(shape: Json) -> Json:
    """Returns a shape's scalars, as features for the search's model. A bucket counts as its upper bound."""
    flat = {name: value["to"] if isinstance(value, dict) and "to" in value else value for name, value in shape.items()}
    return {name: value for name, value in flat.items() if isinstance(value, int | float | str)}


def _related_groups(trials: list[Trial], constants: Json) -> list[Group]:
    """Groups the kernel's trials on other shapes, classes and toolchains, for the search's model to learn from."""
    by_task = defaultdict(list)
    for trial in trials:
        by_task[trial["workload"], trial["hardware"], digest(trial["toolchain"])].append(trial)
    return [
        Group(
            _context(group[0]["shape"]) | {"hardware": hardware, "toolchain": toolchain},
            [(_as_searched(trial, constants), trial["microseconds"]) for trial in group],
        )
        for (_, hardware, toolchain), group in by_task.items()
    ]


def _as_searched(trial: Trial, constants: Json) -> Config:
    """Returns another task's candidate with every constant. Its shape may show the values that it had."""
    theirs = {name: trial["shape"][name] for name in constants if type(trial["shape"].get(name)) is int}
    return with_own_values(theirs | trial["candidate"], constants)


def _distinct(configs: list[Config]) -> list[Config]:
    return list({canonical(config): config for config in configs}.values())
