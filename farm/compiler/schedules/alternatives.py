"""Lets a schedule family state its alternatives, so that each run of the family yields one of its members."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tvm.s_tir import Schedule
from tvm.target import Target

T = TypeVar("T")


@dataclass
class Alternatives:
    """Takes the option of one rank wherever a family offers several. Rank 0 gives the default schedule.

    All lists are read at the same rank, so a family has at most as many members as its longest list has options.
    """

    rank: int
    exhausted: bool = True  # whether no list so far has had an option beyond this rank

    def pick(self, options: Sequence[T]) -> T:
        """Returns the option of this rank, or the first if there are too few. `options` has the best first."""
        if self.rank + 1 < len(options):
            self.exhausted = False
        return options[self.rank] if self.rank < len(options) else options[0]


# A family transforms the schedule in place, and raises if it does not apply to the function.
ScheduleFamily = Callable[[Schedule, Target, Alternatives], None]
