"""One task's trials under its present check, and the final that they call for."""

import math
from collections import Counter
from collections.abc import Iterable

from farm.canonical import digest
from farm.database.history import History, Winner
from farm.database.records import Candidate, Final, Trial
from farm.tuners.protocol import Task

FINALISTS = 4
_GAIN = 0.01  # less is noise


class Ledger:
    def __init__(self, task: Task, history: History) -> None:
        self.history, self._check = history, task.check
        self._stock = set(map(digest, task.stock))
        self.trials: dict[str, Trial] = {}  # the latest of each candidate
        self.best = math.inf
        self.since_gain = 0
        self._count(history.trials)

    def add(self, records: Iterable[Trial | Final]) -> None:
        known = len(self.history.trials)
        self.history.add(records)
        self._count(self.history.trials[known:])

    def winner(self) -> Winner | None:
        winner = self.history.winner()
        return winner if winner and winner.final["check"]["digest"] == self._check["digest"] else None

    def seeds(self) -> list[Candidate]:
        """What did well under other checks, and must be checked again."""
        earlier = [trial for trial in self.history.trials if trial["outcome"] == "ok"]
        ranked = [final["finalists"][0]["candidate"] for final in self.history.finals[-1:]]
        ranked += [trial["candidate"] for trial in sorted(earlier, key=_steady_time)[:FINALISTS]]
        return [candidate for candidate in ranked if digest(candidate) not in self.trials]

    def finalists(self) -> tuple[list[Candidate], list[str]]:
        """Whom to invite, and the keys of those that keep the title unless clearly beaten, in that order."""
        barred = self.history.barred(self._check)
        fit = {key: trial for key, trial in self.trials.items() if trial["outcome"] == "ok" and key not in barred}
        ranked = sorted(fit, key=lambda key: _steady_time(fit[key]))
        undisturbed = [key for key in ranked if "slowdown" not in fit[key]]
        incumbent = [digest(winner.candidate)] if (winner := self.history.winner()) else []
        stock = [key for key in ranked if key in self._stock]
        holders = [key for key in incumbent + stock[:1] if key in fit]
        rivals = [key for key in self._unmet_rivals() if key in fit]
        invited = dict.fromkeys(holders + stock[:2] + rivals + ranked[:FINALISTS] + undisturbed[:FINALISTS])
        return [fit[key]["candidate"] for key in invited], holders

    def needs_final(self) -> bool:
        invited, winner = set(map(digest, self.finalists()[0])), self.winner()
        if winner is None:
            return bool(invited)
        final = winner.final
        same_stock = all(each["stock"] == (digest(each["candidate"]) in self._stock) for each in winner.ranking)
        return bool(invited) and not (invited <= set(final["rivals"]) and same_stock)

    def why_no_winner(self) -> str:
        if not self.trials:
            return "the search found no candidate"
        outcomes = Counter(trial["outcome"] for trial in self.trials.values())
        errors = [trial.get("error", "") for trial in self.trials.values() if trial["outcome"] != "ok"]
        counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
        if not errors:
            return f"every candidate is revoked, or was wrong before ({counts})"
        return f"no valid candidate ({counts}): {Counter(errors).most_common(1)[0][0]}"

    def _count(self, trials: Iterable[Trial]) -> None:
        for trial in trials:
            if trial["check"]["digest"] == self._check["digest"]:
                self.trials[digest(trial["candidate"])] = trial
                microseconds = trial["microseconds"] or math.inf
                self.since_gain = 0 if microseconds < self.best * (1 - _GAIN) else self.since_gain + 1
                self.best = min(self.best, microseconds)

    def _unmet_rivals(self) -> list[str]:
        """Winners of finals, merged in from elsewhere, that no later final has invited."""
        met: set[str] = set()
        unmet = []
        for final in reversed(self.history.finals):
            if (key := digest(final["finalists"][0]["candidate"])) not in met:
                unmet.append(key)
            met.update(final["rivals"])
        return unmet


def _steady_time(trial: Trial) -> float:
    """Its least disturbed sample: interference only ever adds time. The final times it properly."""
    return min(trial["samples"] or [trial["microseconds"] or math.inf]) / trial.get("slowdown", 1.0)
