"""One task's trials under its present check, and the final that they call for."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from farm.canonical import digest
from farm.database.rows import RecordRow, record_row
from farm.driver.spill import Shelf, steady_time
from farm.records.history import History, Winner
from farm.records.types import Candidate, Final, Trial
from farm.tuners.protocol import Task

FINALISTS = 4
TOO_DISTURBED = 2.0  # a final whose reference kernel was this much slower is held again by the next run
_GAIN = 0.01  # less is noise


class Ledger:
    """Takes `history` over, and leaves in it only what a winner is derived from."""

    def __init__(self, task: Task, history: History) -> None:
        self.history, self._check = history, task.check
        self._stock = set(map(digest, task.stock))
        self.stock_size, self.untried_stock = len(self._stock), set(self._stock)
        self.trials = Shelf()
        self.best = self._best_at_gain = math.inf
        self.since_gain = 0
        earlier = sorted((trial for trial in history.trials if trial["outcome"] == "ok"), key=steady_time)
        self._earlier_best = [trial["candidate"] for trial in earlier[:FINALISTS]]
        self._shelve(0, {})

    def add(self, records: Iterable[Trial | Final], rows: Iterable[RecordRow] = ()) -> list[str]:
        """Returns the keys of the trials that count. Their `rows` spare it encoding them again."""
        known = len(self.history.trials)
        self.history.add(records)
        vars(self).pop("_winner", None)
        return self._shelve(known, {row.id: row for row in rows})

    def winner(self) -> Winner | None:
        winner = self._winner
        return winner if winner and winner.final["check"]["digest"] == self._check["digest"] else None

    def seeds(self) -> list[Candidate]:
        """What did well under other checks, and must be checked again."""
        ranked = [final["finalists"][0]["candidate"] for final in self.history.finals[-1:]]
        return [candidate for candidate in ranked + self._earlier_best if digest(candidate) not in self.trials]

    def finalists(self) -> tuple[list[Candidate], list[str]]:
        """Whom to invite, and the keys of those that keep the title unless clearly beaten, in that order."""
        barred = self.history.barred(self._check)
        fit = {key: times for key, times in self.trials.times().items() if key not in barred}
        ranked = sorted(fit, key=fit.__getitem__)
        as_measured = sorted(fit, key=lambda key: fit[key][1])  # a slow spell may have spared the kernel
        incumbent = [digest(winner.candidate)] if (winner := self._winner) else []
        stock = [key for key in ranked if key in self._stock]
        holders = [key for key in incumbent + stock[:1] if key in fit]
        rivals = [key for key in self._unmet_rivals() if key in fit]
        invited = dict.fromkeys(holders + stock[:2] + rivals + ranked[:FINALISTS] + as_measured[:FINALISTS])
        return [self.trials[key]["candidate"] for key in invited], holders

    def needs_final(self) -> bool:
        invited, winner = set(map(digest, self.finalists()[0])), self.winner()
        if winner is None:
            return bool(invited)
        final = winner.final
        same_stock = all(each["stock"] == (digest(each["candidate"]) in self._stock) for each in winner.ranking)
        still_holds = invited <= set(final["rivals"]) and same_stock and final.get("slowdown", 1) < TOO_DISTURBED
        return bool(invited) and not still_holds

    def why_no_winner(self) -> str:
        if not self.trials:
            return "the search found no candidate"
        outcomes = Counter(trial["outcome"] for trial in self.trials.values())
        errors = [trial.get("error", "") for trial in self.trials.values() if trial["outcome"] != "ok"]
        counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
        if not errors:
            return f"every candidate is revoked, or was wrong before ({counts})"
        return f"no valid candidate ({counts}): {Counter(errors).most_common(1)[0][0]}"

    @cached_property
    def _winner(self) -> Winner | None:
        """Each report of progress asks for every task's, and finding it means hashing the finalists."""
        return self.history.winner()

    def _shelve(self, start: int, rows: dict[str, RecordRow]) -> list[str]:
        keys, trials = [], self.history.trials[start:]
        self.history.trials[start:] = [trial for trial in trials if trial["outcome"] == "wrong"]
        for trial in trials:
            if trial["check"]["digest"] == self._check["digest"]:
                row = rows.get(trial["id"]) or record_row(trial)
                assert row.candidate
                keys.append(row.candidate)
                self.trials.put(row.candidate, trial, row.body)
                self.untried_stock.discard(keys[-1])
                self.best = min(self.best, trial["microseconds"] or math.inf)
                self.since_gain += 1
                if self.best < self._best_at_gain * (1 - _GAIN):  # small steps add up
                    self._best_at_gain, self.since_gain = self.best, 0
        return keys

    def _unmet_rivals(self) -> list[str]:
        """Winners of finals, merged in from elsewhere, that no later final has invited."""
        met: set[str] = set()
        unmet = []
        for final in reversed(self.history.finals):
            if (key := digest(final["finalists"][0]["candidate"])) not in met:
                unmet.append(key)
            met.update(final["rivals"])
        return unmet
