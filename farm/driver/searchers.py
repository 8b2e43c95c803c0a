"""Tracks a task's searchers for the driver. A searcher uses one core, so a large cluster needs several."""

import math
from dataclasses import dataclass, field

from farm.cluster.protocol import Worker

_CORES_PER_SEARCHER = 3
_MIN_TRIALS_TO_ADD_ONE = 64  # left in the budget, since a late searcher must first catch up with the others
_MAX_EMPTY_PROPOSALS = 12


@dataclass(eq=False)
class SearcherState:
    """Holds what the driver knows of one searcher. It outlasts a lost searcher, which is rebuilt from the records."""

    index: int
    worker: Worker | None = None  # None until it is built, and after it is lost
    requested: int = 0  # candidates that it is proposing now
    supplied: int = 0  # new candidates that it has proposed in all
    unobserved: list[str] = field(default_factory=list)  # keys of the trials that it has not been sent
    empty_proposals: int = 0  # in a row
    has_ended: bool = False

    def record_reply(self, new: int | None, in_flight: int) -> None:
        """Notes that it proposed `new` new candidates. None means that its space has ended.

        It also ends if it keeps proposing nothing, and no trial is in flight whose result could change that.
        """
        self.supplied += new or 0
        self.empty_proposals = 0 if new else self.empty_proposals + 1
        self.has_ended = new is None or (self.empty_proposals >= _MAX_EMPTY_PROPOSALS and not in_flight)


class Searchers:
    """Decides how many searchers a task has, up to `most`, and which of them to ask next."""

    def __init__(self, most: int = 1) -> None:
        self._most = most
        self.states: list[SearcherState] = []
        self.initial_count = 0  # those that began together, and so split the best first guesses between them

    @property
    def requested(self) -> int:
        return sum(state.requested for state in self.states)

    @property
    def have_ended(self) -> bool:
        return bool(self.states) and all(state.has_ended for state in self.states)

    def grow(self, cores: float, trials_left: float) -> None:
        """Adds searchers until there are enough to keep `cores` cores building."""
        wanted = int(min(self._most, math.ceil(cores / _CORES_PER_SEARCHER), trials_left))
        if not self.states or trials_left >= _MIN_TRIALS_TO_ADD_ONE:
            self.states += map(SearcherState, range(len(self.states), wanted))
        self.initial_count = self.initial_count or len(self.states)

    def ready(self, in_flight: int) -> list[SearcherState]:
        """Returns those that can be asked now, starting with the one that has supplied the fewest candidates.

        One whose last proposal was empty waits for a new result, if any is coming.
        """
        idle = (state for state in self.states if not (state.requested or state.has_ended))
        ready = (state for state in idle if state.unobserved or not (state.empty_proposals and in_flight))
        return sorted(ready, key=lambda state: state.supplied)

    def add_results(self, keys: list[str]) -> None:
        """Notes new trials, which each searcher is sent with its next request."""
        for state in self.states:
            if not state.has_ended:
                state.unobserved += keys
