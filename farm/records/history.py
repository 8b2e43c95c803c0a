"""What one task's records mean: which count, which candidates are barred, and who has won."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf

from farm.canonical import digest
from farm.records.types import Candidate, Check, Final, Finalist, Measured, Revocation, Trial


@dataclass(frozen=True)
class Winner:
    final: Final
    ranking: list[Finalist]  # the final's finalists that may still be served, best first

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
    if record["id"] in revocation.get("records", ()):
        return True
    in_span = revocation.get("since", -inf) <= record["time"] <= revocation.get("until", inf)
    return in_span and revocation.get("node") == record["node"]


class History:
    """The unrevoked records of one workload on one class and toolchain, oldest first.

    `winner` needs only the finals and the wrong trials, so a reader may leave the other trials out.
    """

    def __init__(self, records: Iterable[Trial | Final] = (), revocations: Iterable[Revocation] = ()) -> None:
        self.trials: list[Trial] = []
        self.finals: list[Final] = []
        self._revocations = list(revocations)
        self._revoked_candidates: set[str] = set()
        self._given = 0
        self.add(sorted(records, key=lambda record: (record["time"], record["id"])))

    @property
    def extent(self) -> tuple[int, int]:
        """How many records it was given, revoked ones too, and how many revocations."""
        return self._given, len(self._revocations)

    def add(self, records: Iterable[Trial | Final]) -> None:
        for record in records:
            self._given += 1
            for revocation in self._revocations:
                on_its_class = revocation.get("hardware", record["hardware"]) == record["hardware"]
                if "candidate" in revocation and revocation.get("workload") == record["workload"] and on_its_class:
                    self._revoked_candidates.add(revocation["candidate"])
            if any(is_revoked(record, revocation) for revocation in self._revocations):
                continue
            if record["kind"] == "trial":
                self.trials.append(record)
            else:
                self.finals.append(record)

    def barred(self, check: Check, since: float = inf) -> set[str]:
        """Keys of the candidates that may not win under `check`, or that were found wrong after `since`.

        One wrong result stands until a changed check, such as a corrected reference, covers the same inputs.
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
        if not self.finals:
            return None
        final = self.finals[-1]
        barred = self.barred(final["check"], since=final["time"])
        ranking = [finalist for finalist in final["finalists"] if digest(finalist["candidate"]) not in barred]
        return Winner(final, ranking) if ranking else None
