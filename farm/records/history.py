"""Interprets one task's records: which of them count, which candidates are barred, and which candidate has won."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf

from farm.canonical import digest
from farm.records.types import Candidate, Check, Final, Finalist, Measured, Revocation, Trial, task_id


@dataclass(frozen=True)
class Winner:
    """Holds the final that decides a task, and those of its finalists that may still be served."""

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

    Whether a wrong result stands never depends on a time, since the hosts' clocks may differ: it stands unless the
    final names it as overruled.

    `winner` needs only the finals and the wrong trials, so a reader may leave the other trials out.
    """

    def __init__(self, records: Iterable[Trial | Final] = (), revocations: Iterable[Revocation] = ()) -> None:
        self.trials: list[Trial] = []
        self.finals: list[Final] = []
        self._revocations = list(revocations)
        self._revoked_candidates: set[str] = set()
        self._disputes: set[str] = set()  # the ids of the revocations that dispute this task
        self._record_count = 0
        self.add(sorted(records, key=lambda record: (record["time"], record["id"])))

    @property
    def input_counts(self) -> tuple[int, int]:
        """Returns how many records it has been given, revoked ones included, and how many revocations."""
        return self._record_count, len(self._revocations)

    def add(self, records: Iterable[Trial | Final]) -> None:
        """Appends the records in the order given, leaving out the revoked ones."""
        for record in records:
            if self._revocations and not self._record_count:
                task = list(task_id(record))
                self._disputes = {each["id"] for each in self._revocations if each.get("disputed") == task}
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

    def barred(self, check: Check) -> set[str]:
        """Returns the keys of the candidates that may not enter a new final under `check`: the revoked and the wrong.

        One wrong result bars a candidate, unless `check` is a different check that covers the same inputs, such as a
        corrected reference.
        """
        return self._keys_with_revoked(trial for trial in self._wrong() if not _replaces(check, trial["check"]))

    def overruled_by(self, check: Check) -> list[str]:
        """Returns what a new final under `check` overrules, which is its field `overrules`.

        Those are the ids of the wrong trials whose checks it replaces, of the finals under those checks, and of the
        task's disputes.
        """
        wrong = [trial for trial in self._wrong() if _replaces(check, trial["check"])]
        checks = {trial["check"]["digest"] for trial in wrong}
        finals = [final for final in self.finals if final["check"]["digest"] in checks]
        return sorted([trial["id"] for trial in wrong] + [final["id"] for final in finals] + [*self._disputes])

    def unservable(self, final: Final | None) -> set[str]:
        """Returns the keys of the revoked candidates, and those with a wrong result that `final` does not overrule."""
        return self._keys_with_revoked(self._standing(final))

    def deciding_final(self) -> Final | None:
        """Returns the newest final, unless another check disputes it and has a final that nothing disputes.

        Two checks that disagree cannot both be right, and clocks cannot say which of them is the corrected one.
        """
        if not self.finals:
            return None
        disputing = self._disputing_checks(self.finals[-1])
        others = (final for final in reversed(self.finals) if final["check"]["digest"] in disputing)
        return next((final for final in others if not self._disputing_checks(final)), self.finals[-1])

    def is_disputed(self) -> bool:
        """Tells whether the stock candidates were found to disagree, and the deciding final does not overrule that."""
        if not self._disputes:
            return False
        final = self.deciding_final()
        return not (final and self._disputes.issubset(final.get("overrules", ())))

    def winner(self) -> Winner | None:
        """Returns the winner by the deciding final, or None if there is no final or no finalist may be served."""
        if not (final := self.deciding_final()) or self.is_disputed():
            return None
        unservable = self.unservable(final)
        ranking = [finalist for finalist in final["finalists"] if digest(finalist["candidate"]) not in unservable]
        return Winner(final, ranking) if ranking else None

    def _wrong(self) -> list[Trial]:
        return [trial for trial in self.trials if trial["outcome"] == "wrong"]

    def _keys_with_revoked(self, trials: Iterable[Trial]) -> set[str]:
        return self._revoked_candidates | {digest(trial["candidate"]) for trial in trials}

    def _standing(self, final: Final | None) -> list[Trial]:
        """Returns the wrong trials that `final` does not overrule.

        It must name the trial, and every final under the trial's check: one that it did not know of may be the later.
        """
        overruled = set(final.get("overrules", ())) if final else set()
        in_use = {each["check"]["digest"] for each in self.finals if each["id"] not in overruled}
        return [trial for trial in self._wrong() if trial["id"] not in overruled or trial["check"]["digest"] in in_use]

    def _disputing_checks(self, final: Final) -> set[str]:
        """Returns the digests of the other checks that found a finalist wrong, and that `final` does not overrule."""
        others = [trial for trial in self._standing(final) if trial["check"]["digest"] != final["check"]["digest"]]
        finalists = {digest(each["candidate"]) for each in final["finalists"]} if others else set()
        return {trial["check"]["digest"] for trial in others if digest(trial["candidate"]) in finalists}


def _replaces(new: Check, old: Check) -> bool:
    """Tells whether `new` is a different check that covers all the inputs of `old`."""
    return new["digest"] != old["digest"] and set(old["inputs"]) <= set(new["inputs"])
