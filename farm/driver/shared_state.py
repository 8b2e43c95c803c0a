"""Holds what all queues of a campaign share, and reads and writes the database for them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from farm.canonical import canonical
from farm.cluster.protocol import WorkerPool
from farm.database.connection import UnavailableError
from farm.database.recorder import Recorder
from farm.database.rows import RecordRow
from farm.database.store import Store
from farm.driver.queue_slots import SlotLoads
from farm.driver.task_run import TaskRun
from farm.driver.trials import TaskTrials
from farm.records.types import Alias, Candidate, Trial, Workload, names_of

_MAX_SEEDS, _MAX_RELATED_TRIALS = 8, 4000
_BRIEF_RELATED_TRIALS, _BRIEF_RELATED_TASKS = 512, 8


@dataclass
class SharedState:
    """Holds the workers, the load on their slots, the database, and the records that have yet to be saved."""

    pool: WorkerPool
    store: Store
    recorder: Recorder
    load: SlotLoads = field(default_factory=SlotLoads)
    records: list[RecordRow] = field(default_factory=list)  # that have arrived since the last `save`
    workloads: dict[str, Workload] = field(default_factory=dict)  # to be saved with them, by key

    def save(self) -> None:
        """Saves all that has arrived in one transaction, so a busier driver pays less for each record."""
        records, workloads = self.records, self.workloads
        self.records, self.workloads = [], {}
        if records or workloads:
            self.recorder.add_rows(records, workloads.values())

    def add_aliases(self, run: TaskRun) -> None:
        """Has the next `save` store all the names of a task's workload, if it has several.

        Equal tasks are tuned once and their records carry one name, but users look them up by each entry's.
        """
        names = run.names + [Alias(name=each["name"], shape=each["shape"]) for each in run.trials.history.finals]
        if any(name != names[0] for name in names):
            ours = run.task.workload
            stored = self.store.workloads([run.id.workload]).get(run.id.workload, ours)
            aliases = {canonical(name): name for name in names + names_of(stored)}
            # The database keeps the longer of two bodies, so the aliases are added to that one.
            longer = max(stored, ours, key=lambda workload: len(canonical({**workload, "aliases": []})))
            self.workloads[run.id.workload] = {**longer, "aliases": [aliases[key] for key in sorted(aliases)]}

    def warm_start(self, run: TaskRun, is_brief: bool) -> tuple[list[Candidate], Any]:
        """Returns the seeds and the related trials for a new search, and if it `is_brief`, fewer of those trials.

        While the database is behind or down it returns fewer, since a colder start is better than none.
        """
        seeds = run.trials.seeds()
        related: Sequence[Trial] = []
        limit, tasks = (_BRIEF_RELATED_TRIALS, _BRIEF_RELATED_TASKS) if is_brief else (_MAX_RELATED_TRIALS, None)
        if not self.recorder.backlog:
            with suppress(UnavailableError):
                workload = run.task.workload
                seeds += self.store.seeds(run.id, _MAX_SEEDS)
                seeds = seeds or self.store.namesake_seeds(run.id, workload, _MAX_SEEDS)
                related = self.store.related(workload["family"], run.id, limit, workload["shape"], tasks)
        return seeds, related

    def reload_trials(self, run: TaskRun) -> None:
        """Reads a task's records again if another campaign, a merge or a revocation has changed them meanwhile."""
        self.save()
        if run.outcomes and not self.recorder.backlog:
            with suppress(UnavailableError):
                if self.store.has_changed(run.id, run.trials.history):
                    history = self.store.history(run.id)
                    run.trials.spilled.clear()
                    run.trials = TaskTrials(run.task, history)
