"""Finds the changes to a kernel's code that are worth a trial, and tries them on the best config so far.

Most of them do nothing or do harm, and which of them pays depends little on the tiles. So they are no part of the
space's product: they are added to the best candidate one at a time, and kept where they gain.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress

from triton.runtime.autotuner import Heuristics

from farm.canonical import Json, canonical
from farm.hardware.classes import HardwareClass
from farm.records.types import Candidate
from farm.runtime.triton.constants import CODE_KEYS, LOOP_STAGES, LOOP_UNROLL, ORDER, order_text
from farm.runtime.triton.dataflow import Dataflow
from farm.runtime.triton.fingerprint import is_triton_function, kernel_outline, layers
from farm.runtime.triton.hazards import Hazards
from farm.runtime.triton.launch import Launch
from farm.runtime.triton.rewriting import NotRewritableError, rewritten
from farm.runtime.triton.tiles import grid_of, read_dataflow

_REGISTERS_OF_AN_SM, _THREADS_PER_WARP = 1 << 16, 32
_SCHEDULERS = 4  # of an SM, each with its share of the registers and a whole number of warps
_LEAST_GAIN = 1.02  # that a change must bring to be built on
_FAR_BETTER = 1.1  # a config that is this much faster than those on which a change was useless gets it once more
_UNCHANGED = {"num_ctas": 1}  # every autotuned candidate names this; the other changes are absent unless they are made


def code_knobs(launch: Launch, hardware: HardwareClass) -> Json:
    """Returns the values to try for `maxnreg`, `num_ctas` and each of `CODE_KEYS`, where they apply to the launch."""
    knobs: Json = {}
    is_set = "maxnreg" in launch.named or any(getattr(config, "maxnreg", None) for config in launch.own_configs)
    if not is_set and not launch.interpreted and not launch.mentions("warp_specialize"):
        # Each lets one more warp onto each scheduler. Only a kernel with a dot is likely to need more than 96.
        knobs["maxnreg"] = [168, 128, 96] if launch.mentions("dot") else [64]
    has_clusters = hardware.kind == "cuda" and hardware.capability >= (9, 0)
    is_single = launch.autotuned and all(config.num_ctas == 1 for config in launch.own_configs)
    if has_clusters and is_single and launch.mentions("dot") and Hazards(launch).may_split_programs():
        knobs["num_ctas"] = [2]
    wrappers = list(layers(launch.kernel))[launch.autotuned : -1]
    if not all(type(each) is Heuristics for each in wrappers) or not (flow := read_dataflow(launch)):
        return knobs
    # Programs that wait for each other might wait forever in another order, or on a load that was made ahead.
    may_wait = launch.mentions("volatile") or (launch.mentions("atomic") and launch.mentions("While"))
    has_loop = any(value.kind == "loop" for value in flow.values)
    # The rewriting would not see these ask for a program's id.
    hides_ids = "ctaid" in kernel_outline(launch.function) or any(map(is_triton_function, launch.constants.values()))
    wanted: Json = {
        LOOP_STAGES: [3, 2] if has_loop and not may_wait and not Hazards(launch).why_unsafe({LOOP_STAGES: 2}) else [],
        LOOP_UNROLL: [2] if has_loop else [],
        ORDER: [] if may_wait or hides_ids else _orders(launch, flow),
    }
    for key, values in wanted.items():
        with suppress(NotRewritableError):
            if values and rewritten(launch.kernel, {key: values[0]}):
                knobs[key] = values
    return knobs


def without(candidate: Candidate, keys: Iterable[str]) -> Candidate:
    """Returns the candidate with these changes of its code undone."""
    undone = set(keys)
    kept = {key: value for key, value in candidate.items() if key not in undone}
    return kept | {key: value for key, value in _UNCHANGED.items() if key in undone}


def _orders(launch: Launch, flow: Dataflow) -> list[str]:
    """Returns orders in which to start the programs.

    Where later programs loop for longer, as in causal attention, they go first, so that short ones fill the end. With
    another axis as the fastest, neighbours in time share other data in the cache.
    """
    used = [axis for axis, size in enumerate(grid_of(launch)[:3]) if size > 1]
    stops = {each for value in flow.values if value.kind == "loop" for each in value.inputs[1].sources()}
    uneven = {each.name for each in stops if each.kind == "program"}

    def others(axis: int) -> list[tuple[int, bool]]:
        return [(other, False) for other in sorted({0, 1, 2} - {axis}, key=lambda other: (other not in used, other))]

    longest_first = [[*others(axis), (axis, True)] for axis in used if str(axis) in uneven]
    # An axis of one program may go anywhere. Last, it leaves the others the first axis, whose length has no limit.
    longest_first = [sorted(order, key=lambda pair: pair[0] not in used) for order in longest_first]
    return [*map(order_text, longest_first), *(order_text([(axis, False), *others(axis)]) for axis in used[1:])]


class CodeSearch:
    """Proposes the best candidate so far with one more change of its code. `knobs` is what `code_knobs` returned.

    `seeds` are earlier winners that change the code, and come first.
    """

    def __init__(self, knobs: Json, seeds: list[Candidate]) -> None:
        self._knobs, self._seeds = knobs, seeds
        self._times: dict[str, tuple[Candidate, float]] = {}  # infinite for a candidate that failed
        self._pending: dict[str, Candidate] = {}

    @property
    def is_waiting(self) -> bool:
        """Tells whether results are still to come, which may call for more changes."""
        return bool(self._knobs and self._pending)

    @property
    def lead(self) -> int:
        """Returns how many more of the candidates so far leave the code alone than change it."""
        known = [*(candidate for candidate, _ in self._times.values()), *self._pending.values()]
        return sum(-1 if self.code_of(candidate) else 1 for candidate in known)

    @property
    def has_seeds(self) -> bool:
        """Tells whether some seed has not been proposed yet."""
        return any(canonical(seed) not in self._times.keys() | self._pending.keys() for seed in self._seeds)

    @property
    def pending(self) -> list[Candidate]:
        return list(self._pending.values())

    def has_tried(self, candidate: Candidate) -> bool:
        return canonical(candidate) in self._times

    def code_of(self, candidate: Candidate) -> Candidate:
        named = {key: value for key, value in candidate.items() if key in self._knobs or key in CODE_KEYS}
        return {key: value for key, value in named.items() if (key, value) not in _UNCHANGED.items()}

    def note_proposed(self, candidates: list[Candidate]) -> None:
        self._pending |= {canonical(candidate): candidate for candidate in candidates}

    def observe(self, candidate: Candidate, microseconds: float | None) -> None:
        """Records the time of any candidate, also one that leaves the code alone. None means that it failed."""
        self._pending.pop(key := canonical(candidate), None)
        self._times[key] = candidate, microseconds or math.inf

    def propose(self, count: int) -> list[Candidate]:
        known = self._times.keys() | self._pending.keys()
        new = {key: each for each in self._steps() if (key := canonical(each)) not in known}
        self.note_proposed(proposed := list(new.values())[: max(count, 0)])
        return proposed

    def _steps(self) -> Iterator[Candidate]:
        yield from self._seeds
        timed = [(candidate, time) for candidate, time in self._times.values() if time < math.inf]
        if not timed or not self._knobs:
            return
        best, time = min(timed, key=lambda pair: pair[1] * _LEAST_GAIN ** len(self.code_of(pair[0])))
        if plain := [pair for pair in timed if not self.code_of(pair[0])]:
            yield min(plain, key=lambda pair: pair[1])[0] | self.code_of(best)
        for rank in range(max(map(len, self._knobs.values()))):
            for key, value in ((key, values[rank]) for key, values in self._knobs.items() if rank < len(values)):
                if _suits(best, key, value) and self._is_promising(key, value, time):
                    yield best | {key: value}

    def _is_promising(self, key: str, value: object, best_time: float) -> bool:
        """Tells whether a change has gained before, or has not been tried on a config nearly as good as the best."""
        if any(candidate.get(key) == value for candidate in self._pending.values()):
            return False
        pairs = []  # the times without the change and with it
        for candidate, time in self._times.values():
            if candidate.get(key) == value:
                unchanged = self._times.get(canonical(without(candidate, [key])))
                pairs.append((unchanged[1] if unchanged else time, time))
        has_gained = any(before > after * _LEAST_GAIN for before, after in pairs)
        return has_gained or all(math.inf > before > best_time * _FAR_BETTER for before, _ in pairs)


def _suits(candidate: Candidate, key: str, value: int) -> bool:
    """Tells whether a limit on registers makes room for a whole number of this candidate's programs."""
    if key != "maxnreg":
        return True
    warps = _REGISTERS_OF_AN_SM // (_SCHEDULERS * _THREADS_PER_WARP * value) * _SCHEDULERS
    return warps > candidate["num_warps"] and warps % candidate["num_warps"] == 0
