"""A task's searchers, as the driver follows them. Proposing takes one core, so a large cluster needs several."""

import math
from dataclasses import dataclass, field
from typing import Any

_CORES_PER_SEARCHER = 3
_FEWEST_TRIALS_FOR_A_LATECOMER = 64  # it must first catch up with the others
_MOST_EMPTY_PROPOSALS = 12


@dataclass(eq=False)
class Seat:
    """Where one searcher sits. Whoever takes it after a loss starts from the records."""

    index: int
    member: Any = None  # that hosts it
    asked: int = 0  # candidates that it is proposing now
    supplied: int = 0
    unobserved: list[str] = field(default_factory=list)  # keys of trials that it has not heard of
    empty_proposals: int = 0
    has_ended: bool = False

    def answered(self, fresh: int | None, in_flight: int) -> None:
        """With how many new candidates, or None where its space has ended."""
        self.supplied += fresh or 0
        self.empty_proposals = 0 if fresh else self.empty_proposals + 1
        self.has_ended = fresh is None or (self.empty_proposals >= _MOST_EMPTY_PROPOSALS and not in_flight)


class Searchers:
    def __init__(self, most: int = 1) -> None:
        self._most = most
        self.seats: list[Seat] = []
        self.founders = 0  # those that began together, and so split the best guesses between them

    @property
    def asked(self) -> int:
        return sum(seat.asked for seat in self.seats)

    @property
    def have_ended(self) -> bool:
        return bool(self.seats) and all(seat.has_ended for seat in self.seats)

    def grow(self, cores: float, trials_left: float) -> None:
        """To as many as keep that many cores building."""
        wanted = int(min(self._most, math.ceil(cores / _CORES_PER_SEARCHER), trials_left))
        if not self.seats or trials_left >= _FEWEST_TRIALS_FOR_A_LATECOMER:
            self.seats += map(Seat, range(len(self.seats), wanted))
        self.founders = self.founders or len(self.seats)

    def ready(self, in_flight: int) -> list[Seat]:
        """Those that can be asked, the least heard first. One that had nothing waits for news, if any is coming."""
        free = (seat for seat in self.seats if not (seat.asked or seat.has_ended))
        hopeful = (seat for seat in free if seat.unobserved or not (seat.empty_proposals and in_flight))
        return sorted(hopeful, key=lambda seat: seat.supplied)

    def tell(self, keys: list[str]) -> None:
        for seat in self.seats:
            if not seat.has_ended:
                seat.unobserved += keys
