"""How a rule states its alternatives, so that one pass through it yields one member of its family."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tvm.s_tir import Schedule
from tvm.target import Target

T = TypeVar("T")


@dataclass
class Alternatives:
    """Takes the option of a given rank wherever a rule offers several. Rank 0 is the default schedule."""

    rank: int
    exhausted: bool = True

    def pick(self, options: Sequence[T]) -> T:
        if self.rank + 1 < len(options):
            self.exhausted = False
        return options[self.rank] if self.rank < len(options) else options[0]


ScheduleFamily = Callable[[Schedule, Target, Alternatives], None]
