"""Interprets one task's records: which of them count, which candidates are barred, and which candidate has won."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf

from farm.canonical import digest
from farm.records.types import Candidate, Check, Final, Finalist, Measured, Revocation, Trial


@dataclass(frozen=True)
class Winner:
    """Holds a task's newest final, and those of its finalists that may still be served."""

    final: Final
    ranking: list[Finalist]  # best first, and never empty

    @property
    def candidate(self) -> Candidate:
        return self.ranking[0]["candidate"]

    @property
    def microseconds(self) -> float:
        return self.ranking[0]["microseconds"]

    @property
    def baseline_microseconds(self) -> float | None:
        baseline = self.final["baseline"]
        return baseline["microseconds"] if baseline else None


def is_revoked(record: Measured, revocation: Revocation) -> bool:
    """Tells whether the revocation withdraws the record, by its id or by its node and time."""
    if record["id"] in revocation.get("records", ()):
        return True
    in_span = revocation.get("since", -inf) <= record["time"] <= revocation.get("until", inf)
    return in_span and revocation.get("node") == record["node"]


class History:
    """Holds the unrevoked records of one task, oldest first.

    `winner` needs only the finals and the wrong trials, so a reader may leave the other trials out.
    """

    def __init__(self, records: Iterable[Trial | Final] = (), revocations: Iterable[Revocation] = ()) -> None:
        self.trials: list[Trial] = []
        self.finals: list[Final] = []
        self._revocations = list(revocations)
        self._revoked_candidates: set[str] = set()
        self._record_count = 0
        self.add(sorted(records, key=lambda record: (record["time"], record["id"])))

    @property
    def input_counts(self) -> tuple[int, int]:
        """Returns how many records it has been given, revoked ones included, and how many revocations."""
        return self._record_count, len(self._revocations)

    def add(self, records: Iterable[Trial | Final]) -> None:
        """Appends the records in the order given, leaving out the revoked ones."""
        for record in records:
            self._record_count += 1
            for revocation in self._revocations:
                same_class = revocation.get("hardware", record["hardware"]) == record["hardware"]
                if "candidate" in revocation and revocation.get("workload") == record["workload"] and same_class:
                    self._revoked_candidates.add(revocation["candidate"])
            if any(is_revoked(record, revocation) for revocation in self._revocations):
                continue
            if record["kind"] == "trial":
                self.trials.append(record)
            else:
                self.finals.append(record)

    def barred(self, check: Check, since: float = inf) -> set[str]:
        """Returns the keys of the candidates that may not win under `check`: those revoked, and those found wrong.

        One wrong result bars a candidate, unless `check` is a different check that covers the same inputs, such as a
        corrected reference. A wrong result after the time `since` bars it in any case.
        """
        return self._revoked_candidates | {
            digest(trial["candidate"])
            for trial in self.trials
            if trial["outcome"] == "wrong"
            and (
                trial["check"]["digest"] == check["digest"]
                or not set(trial["check"]["inputs"]) <= set(check["inputs"])
                or trial["time"] > since
            )
        }

    def winner(self) -> Winner | None:
        """Returns the winner by the newest final, or None if there is no final or all its finalists are barred."""
        if not self.finals:
            return None
        final = self.finals[-1]
        barred = self.barred(final["check"], since=final["time"])
        ranking = [finalist for finalist in final["finalists"] if digest(finalist["candidate"]) not in barred]
        return Winner(final, ranking) if ranking else None
