"""The tasks of one tuner on one class and toolchain, and handing them to that class's workers."""

import math
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from farm.canonical import canonical
from farm.cluster import budget, sharing
from farm.cluster.fleet import Fleet, Member, Reply
from farm.cluster.ledger import Ledger
from farm.cluster.node import SearcherLostError
from farm.cluster.slots import Slot
from farm.cluster.tasks import TaskRun
from farm.database.connection import UnavailableError
from farm.database.recorder import Recorder
from farm.database.records import Alias, Candidate, Final, Toolchain, Trial, Workload, names_of
from farm.database.store import Store
from farm.errors import FarmError
from farm.hardware.classes import HardwareClass
from farm.tuners.protocol import Knowledge

BATCHES_PER_SLOT = 2  # one is built while the other is timed
_SMALLEST_BATCH, _LARGEST_PROPOSAL = 8, 256
_MOST_EMPTY_PROPOSALS, _MOST_SETBACKS = 12, 12
_SEEDS, _RELATED_TRIALS = 8, 4000

Place = tuple[Member, Slot]


@dataclass
class Commons:
    """What all queues of a campaign share."""

    fleet: Fleet
    store: Store
    recorder: Recorder
    load: Counter[Place] = field(default_factory=Counter)  # batches at each slot
    records: list[Trial | Final] = field(default_factory=list)  # that have arrived since the last `save`
    workloads: dict[str, Workload] = field(default_factory=dict)

    def save(self) -> None:
        """All that arrived together shares a transaction, so a busier driver pays less for each record."""
        records, workloads = self.records, self.workloads
        self.records, self.workloads = [], {}
        if records or workloads:
            self.recorder.add(records, workloads.values())


class Queue:
    def __init__(
        self, tuner: str, hardware: HardwareClass, toolchain: Toolchain, clock: budget.Clock, commons: Commons
    ) -> None:
        self.tuner, self.hardware, self.toolchain, self.clock = tuner, hardware, toolchain, clock
        self._fleet, self._store, self._recorder = commons.fleet, commons.store, commons.recorder
        self._commons, self._load = commons, commons.load
        self.runs: dict[str, TaskRun] = {}
        self.active: list[TaskRun] = []
        self.places: list[Place] = []
        self._batch_size = _SMALLEST_BATCH

    def refresh_places(self) -> None:
        self.places = [
            (member, slot)
            for member in self._fleet.members.values()
            if member.toolchains.get((self.tuner, self.hardware)) == self.toolchain
            for slot in member.inventory.slots(self.hardware)
        ]
        for member, _ in self.places[:1]:  # a batch gives every core a build
            cores_per_slot = len(member.inventory.cores) // len(member.inventory.slots(self.hardware))
            self._batch_size = max(_SMALLEST_BATCH, cores_per_slot)

    def begin(self, run: TaskRun) -> None:
        run.begin(self._store.history(run.id))
        self.active.append(run)
        self._keep_names(run)

    def advance(self) -> None:
        """Hands out whatever can be done now."""
        runs = sorted(self.active, key=self._priority)
        for run in runs:
            self._conclude(run)
        for run, common in sharing.due(self.runs, self.active):
            run.owe(common)
        if not self.places:
            return
        openings = self._openings()
        share = math.ceil(sum(run.in_flight + len(run.proposed) for run in runs) / len(self.places))
        for run in runs:
            self._dispatch(run, openings, share)
        # Proposing takes one core, so a big machine is fed by the searchers of several tasks at once.
        room = BATCHES_PER_SLOT * len(self.places) + self._batch_size // 4
        room -= sum(self._load[place] for place in self.places)
        room -= sum(run.is_busy + math.ceil(len(run.proposed) / self._batch_size) for run in runs)
        for run in runs:
            if room > 0 and self._propose(run):
                room -= 1

    def least_busy_member(self) -> Member:
        members = Counter({member: 0 for member, _ in self.places})
        members.update(run.searcher for run in self.active if run.searcher in members)
        return min(members, key=members.__getitem__)

    def seconds_left(self, run: TaskRun) -> float:
        return budget.seconds_left(run.budget, self.clock, len(self.active) / max(1, len(self.places)))

    def end(self, run: TaskRun, error: str | None = None) -> None:
        if run.has_ended:
            return
        run.stage, run.error = ("failed" if error else "done"), error
        run.proposed.clear()
        run.unobserved.clear()
        run.ledger.trials.clear()
        if run in self.active:
            self.active.remove(run)
            for member in {member for member, _ in self.places}:
                self._fleet.call(member, "release", run.id.workload, self.hardware)

    def _keep_names(self, run: TaskRun) -> None:
        """Records carry one name, but equal tasks are tuned once, and users look them up by each entry's."""
        names = run.names + [Alias(name=each["name"], shape=each["shape"]) for each in run.ledger.history.finals]
        if any(name != names[0] for name in names):
            ours = run.task.workload
            stored = self._store.workloads([run.id.workload]).get(run.id.workload, ours)
            aliases = {canonical(name): name for name in names + names_of(stored)}
            # The database keeps the longer of two bodies.
            fuller = max(stored, ours, key=lambda workload: len(canonical({**workload, "aliases": []})))
            self._commons.workloads[run.id.workload] = {**fuller, "aliases": [aliases[key] for key in sorted(aliases)]}

    def _priority(self, run: TaskRun) -> float:
        """Without a time limit, tasks go in the campaign's order, so that the first are finished first."""
        return -budget.expected_gain(run.task.weight, run.ledger, run.in_flight) if run.budget.minutes else 0

    def _allowance(self, run: TaskRun) -> float:
        if run.owed is not None:  # on top of the budget
            return len(run.proposed) or max(run.offers_left, 1)
        limit = budget.most_trials(run.budget, run.task.default_trials)
        return budget.allowance(limit, run.ledger, run.in_flight, self.seconds_left(run))

    def _openings(self) -> deque[Place]:
        """A place for each batch that could be sent now, the idle ones first."""
        loads = [(place, self._load[place]) for place in self.places]
        return deque(place for level in range(BATCHES_PER_SLOT) for place, load in loads if load <= level)

    def _propose(self, run: TaskRun) -> bool:
        room = BATCHES_PER_SLOT * len(self.places) * self._batch_size - run.in_flight
        count = int(min(room, self._allowance(run), _LARGEST_PROPOSAL))
        awaits_results = run.empty_proposals and run.in_flight and not run.unobserved
        if run.stage != "searching" or run.is_busy or run.proposed or run.is_exhausted or awaits_results or count < 1:
            return False
        knowledge = None
        if run.searcher is None or not run.searcher.alive:
            run.searcher, run.unobserved, knowledge = self.least_busy_member(), [], self._knowledge(run)
        results, run.unobserved, run.is_busy = [run.ledger.trials[key] for key in run.unobserved], [], True
        count = min(count, self._batch_size * len(self.places))
        arguments = (run.task, self.hardware, knowledge, results, count)
        self._fleet.call(run.searcher, "propose", *arguments, then=partial(self._proposed, run))
        return True

    def _knowledge(self, run: TaskRun) -> Knowledge:
        seeds, related = run.ledger.seeds(), []
        if not self._recorder.backlog:
            with suppress(UnavailableError):  # a colder start is better than none
                seeds += self._store.seeds(run.id, _SEEDS)
                related = self._store.related(run.task.workload["family"], run.id, _RELATED_TRIALS)
        limit = budget.most_trials(run.budget, run.task.default_trials)
        seeds = list(run.owed.values()) if run.owed else seeds
        return Knowledge(list(run.ledger.trials.values()), seeds, related, limit)

    def _proposed(self, run: TaskRun, reply: Reply) -> None:
        run.is_busy = False
        if reply.lost or isinstance(reply.error, SearcherLostError):
            run.searcher = None
            self._setback(run, f"the search keeps dying: {reply.error or 'its worker was lost'}")
        elif reply.error:
            self.end(run, explained(reply.error))
        elif not run.has_ended:
            run.accept(reply.value)
            run.is_exhausted |= run.empty_proposals >= _MOST_EMPTY_PROPOSALS and not run.in_flight

    def _dispatch(self, run: TaskRun, openings: deque[Place], share: int) -> None:
        """Batches are smaller where a slot's `share` of all work is, so that little work still uses every slot."""
        if run.stage == "final" and not run.is_busy and openings:
            run.is_busy = True
            self._send(run, openings.popleft(), "final", *run.ledger.finalists(), batch=[])
        while run.stage == "searching" and run.proposed and openings:
            size = int(min(self._batch_size, share, len(run.proposed), self._allowance(run)))
            if size < 1:
                return
            batch = [run.proposed.popleft() for _ in range(size)]
            run.in_flight += size
            self._send(run, openings.popleft(), "measure", batch, run.ledger.best, batch=batch)

    def _send(
        self, run: TaskRun, place: Place, method: str, *arguments: Any, batch: list[Candidate], load: int = 1
    ) -> None:
        self._load[place] += load
        then = partial(self._measured, run, place, batch, load)
        self._fleet.call(place[0], method, run.task, place[1], *arguments, then=then)

    def _measured(self, run: TaskRun, place: Place, batch: list[Candidate], load: int, reply: Reply) -> None:
        """Of a batch, or with none, of a final."""
        self._load[place] -= load
        run.in_flight -= len(batch)
        if not batch and not run.has_ended:
            run.is_busy, run.stage = False, "searching"
        if reply.lost:
            run.proposed.extendleft(reversed(batch))
            self._setback(run, "its workers keep dying")
        elif reply.error:
            self.end(run, explained(reply.error))
        else:
            self._record(run, reply.value.records, is_final=not batch)
            if (unbuilt := reply.value.unbuilt) and not run.has_ended:  # the slot takes other batches meanwhile
                run.in_flight += len(unbuilt)
                self._send(run, place, "measure", unbuilt, run.ledger.best, batch=unbuilt, load=0)
            member, waited = place[0], reply.value.waited
            self.clock.seconds -= max(0, waited - member.waited) / len({each for each, _ in self.places} | {member})
            member.waited = max(member.waited, waited)

    def _record(self, run: TaskRun, records: list[Any], is_final: bool) -> None:
        for record in records:
            if record["kind"] == "final" and run.ledger.history.finals:
                # The newest final names the winner, and this node's clock may be behind another's.
                record["time"] = max(record["time"], run.ledger.history.finals[-1]["time"] + 0.001)
        self._commons.records += records
        self._commons.workloads[run.id.workload] = run.task.workload
        keys = run.ledger.add(records)
        run.seen.difference_update(keys)
        run.setbacks = 0
        if is_final:
            run.has_held_final = any(record["kind"] == "final" for record in records)
        else:
            run.outcomes.update(record["outcome"] for record in records)
            run.unobserved += keys

    def _conclude(self, run: TaskRun) -> None:
        if run.stage != "searching" or run.is_busy or run.in_flight:
            return
        if self._allowance(run) >= 1 and (run.proposed or not run.is_exhausted):
            return
        run.is_exhausted = True
        run.proposed.clear()
        if run.common and run.shortlist is None:
            searched = budget.most_trials(run.budget, run.task.default_trials)
            run.shortlist = sharing.shortlist(run.ledger.trials.values(), searched, run.common)
        if run.common and run.owed is None:
            return  # until its family's other shapes are searched
        if not run.has_held_final:
            self._catch_up(run)
        if not run.has_held_final and run.ledger.needs_final():
            run.stage = "final"
        else:
            self.end(run, None if run.ledger.winner() else run.ledger.why_no_winner())

    def _catch_up(self, run: TaskRun) -> None:
        """Another campaign, a merge or a revocation may have touched this task meanwhile."""
        if run.outcomes and not self._recorder.backlog:
            with suppress(UnavailableError):
                history = self._store.history(run.id)
                run.ledger.trials.clear()
                run.ledger = Ledger(run.task, history)

    def _setback(self, run: TaskRun, reason: str) -> None:
        run.setbacks += 1
        if run.setbacks > _MOST_SETBACKS + BATCHES_PER_SLOT * len(self.places):
            self.end(run, reason)


def explained(error: BaseException) -> str:
    return str(error) if isinstance(error, FarmError) else f"{type(error).__name__}: {error}"
