"""Hands out a search's candidates in rounds, each of which is planned from the results of all earlier ones."""

from abc import ABC, abstractmethod

from farm.canonical import digest
from farm.records.types import Candidate


class RoundSearcher(ABC):
    """Proposes one round at a time. A subclass's `observe` must take each result's digest out of `_pending`."""

    def __init__(self) -> None:
        self._pending: set[str] = set()
        self._round: list[Candidate] = []

    def propose(self, count: int) -> list[Candidate] | None:
        if not self._round and not self._pending:
            self._round = self._next_round()
            if not self._round:
                return None
        batch, self._round = self._round[:count], self._round[count:]
        self._pending.update(map(digest, batch))
        return batch

    @abstractmethod
    def _next_round(self) -> list[Candidate]:
        """Returns the next round's candidates, or none if the search is over."""
