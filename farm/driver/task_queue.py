"""The tasks of one tuner on one class and toolchain, and handing them to that class's workers."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from farm.canonical import canonical
from farm.cluster.pool import Fleet, Member, Reply
from farm.database.connection import UnavailableError
from farm.database.recorder import Recorder
from farm.database.rows import RecordRow, record_row
from farm.database.store import Store
from farm.driver import budget, common_configs
from farm.driver.searchers import Seat
from farm.driver.task_run import TaskRun
from farm.driver.trials import Ledger
from farm.errors import FarmError
from farm.hardware.classes import HardwareClass
from farm.hardware.slots import Slot
from farm.records.types import Alias, Candidate, Toolchain, Workload, names_of
from farm.tuners.protocol import Knowledge
from farm.worker.node import SearcherLostError

BATCHES_PER_SLOT = 2  # one is built while the other is timed
_SMALLEST_BATCH, _LARGEST_PROPOSAL = 8, 256
_MOST_SETBACKS = 12
_SEEDS, _RELATED_TRIALS = 8, 4000

Place = tuple[Member, Slot]


@dataclass
class Commons:
    """What all queues of a campaign share."""

    fleet: Fleet
    store: Store
    recorder: Recorder
    load: Counter[Place] = field(default_factory=Counter)  # candidates at each slot
    records: list[RecordRow] = field(default_factory=list)  # that have arrived since the last `save`
    workloads: dict[str, Workload] = field(default_factory=dict)

    def save(self) -> None:
        """All that arrived together shares a transaction, so a busier driver pays less for each record."""
        records, workloads = self.records, self.workloads
        self.records, self.workloads = [], {}
        if records or workloads:
            self.recorder.add_rows(records, workloads.values())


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
        self._batch_size, self._cores = _SMALLEST_BATCH, 0

    def refresh_places(self) -> None:
        self.places = [
            (member, slot)
            for member in self._fleet.members.values()
            if member.toolchains.get((self.tuner, self.hardware)) == self.toolchain
            for slot in member.inventory.slots(self.hardware)
        ]
        for member, _ in self.places[:1]:  # a batch gives every core a build
            cores_per_slot = len(member.inventory.cores) // len(member.inventory.slots(self.hardware))
            # A GPU times while all of those build, so it needs some that are ready besides.
            self._batch_size = max(_SMALLEST_BATCH, cores_per_slot * (3 if self.hardware.kind == "cuda" else 2) // 2)
        self._cores = sum(len(member.inventory.cores) for member in {member for member, _ in self.places})

    def begin(self, run: TaskRun) -> None:
        run.begin(self._store.history(run.id))
        self.active.append(run)
        self._keep_names(run)

    def advance(self) -> None:
        """Hands out whatever can be done now."""
        runs = sorted(self.active, key=self._priority)
        for run in runs:
            self._conclude(run)
        for run, common in common_configs.due(self.runs, self.active):
            run.owe(common)
        if not self.places:
            return
        share = math.ceil(sum(run.in_flight + len(run.proposed) for run in runs) / len(self.places))
        for run in runs:
            self._dispatch(run, share)
        # Proposing takes one core, so a big machine is fed by the searchers of several tasks at once.
        room = (BATCHES_PER_SLOT * len(self.places) + self._batch_size // 4) * self._batch_size
        room -= sum(self._load[place] for place in self.places)
        room -= sum(run.searchers.asked + len(run.proposed) for run in runs)
        for run in runs:
            if room <= 0:
                break
            room -= self._propose(run)

    def least_busy_member(self) -> Member:
        members = Counter({member: 0 for member, _ in self.places})
        members.update(seat.member for run in self.active for seat in run.searchers.seats if seat.member in members)
        return min(members, key=members.__getitem__)

    def seconds_left(self, run: TaskRun) -> float:
        return budget.seconds_left(run.budget, self.clock, len(self.active) / max(1, len(self.places)))

    def end(self, run: TaskRun, error: str | None = None) -> None:
        if run.has_ended:
            return
        run.stage, run.error = ("failed" if error else "done"), error
        run.proposed.clear()
        run.searchers.seats.clear()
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
        return budget.allowance(run.most_trials, run.ledger, run.in_flight, self.seconds_left(run), run.roofline)

    def _opening(self) -> Place | None:
        """The idlest place, if it has room for enough to be worth a call."""
        place = min(self.places, key=self._load.__getitem__)
        return place if 2 * self._room_at(place) >= self._batch_size else None

    def _room_at(self, place: Place) -> int:
        return BATCHES_PER_SLOT * self._batch_size - self._load[place]

    def _propose(self, run: TaskRun) -> int:
        """Returns how many candidates it asked for."""
        one_each, searchers = self._batch_size * len(self.places), run.searchers
        # Where tasks compete for time it keeps a full batch ready, or the next opening would go to a lesser one.
        spare = one_each if run.budget.minutes and len(self.active) > 1 else 0
        if run.stage != "searching" or len(run.proposed) >= max(1, spare) or run.is_exhausted:
            return 0
        window = min(BATCHES_PER_SLOT * one_each + spare, budget.most_in_flight(run.most_trials, run.ledger))
        unsent = searchers.asked + len(run.proposed)
        room, allowance = window - run.in_flight - unsent, self._allowance(run) - unsent
        if allowance < 1 or 2 * room < min(self._batch_size, window / 2, allowance):
            return 0
        searchers.grow(self._cores / len(self.active), allowance)
        left = count = int(min(room, allowance, min(one_each, _LARGEST_PROPOSAL) * len(searchers.seats)))
        seats = searchers.ready(run.in_flight)
        for waiting, seat in zip(range(len(seats), 0, -1), seats, strict=True):
            if part := min(math.ceil(left / waiting), one_each, _LARGEST_PROPOSAL):
                self._ask(run, seat, part)
                left -= part
        return count - left

    def _ask(self, run: TaskRun, seat: Seat, count: int) -> None:
        knowledge = None
        if seat.member is None or not seat.member.alive:
            seat.member, seat.unobserved, knowledge = self.least_busy_member(), [], self._knowledge(run, seat)
        results, seat.unobserved, seat.asked = run.ledger.trials.packed(seat.unobserved), [], count
        arguments = (run.task, self.hardware, knowledge, results, count, seat.index)
        self._fleet.call(seat.member, "propose", *arguments, then=partial(self._proposed, run, seat))

    def _knowledge(self, run: TaskRun, seat: Seat) -> Knowledge:
        """Seeds go to the first searcher alone, or each would propose them."""
        seeds, related = [], []
        if seat.index == 0:
            seeds = run.ledger.seeds()
        if seat.index == 0 and not self._recorder.backlog:
            with suppress(UnavailableError):  # a colder start is better than none
                seeds += self._store.seeds(run.id, _SEEDS)
                workload = run.task.workload
                related = self._store.related(workload["family"], run.id, _RELATED_TRIALS, workload["shape"])
        seeds = list(run.owed.values()) if run.owed else seeds
        trials = run.ledger.trials.packed()
        return Knowledge(trials, seeds, related, run.most_trials, (seat.index, run.searchers.founders))

    def _proposed(self, run: TaskRun, seat: Seat, reply: Reply) -> None:
        seat.asked = 0
        if reply.lost or isinstance(reply.error, SearcherLostError):
            seat.member = None
            self._setback(run, f"the search keeps dying: {reply.error or 'its worker was lost'}", at_once=0)
        elif reply.error:
            self.end(run, explained(reply.error))
        elif not run.has_ended:
            seat.answered(None if reply.value is None else run.accept(reply.value), run.in_flight)
            run.is_exhausted |= run.searchers.have_ended

    def _dispatch(self, run: TaskRun, share: int) -> None:
        """Batches are smaller where a slot's `share` of all work is, so that little work still uses every slot."""
        if run.stage == "final" and not run.is_in_final and (place := self._opening()):
            run.is_in_final = True
            self._send(run, place, "final", *run.ledger.finalists(), batch=[])
        while run.stage == "searching" and run.proposed and (place := self._opening()):
            size = int(min(self._batch_size, self._room_at(place), share, len(run.proposed), self._allowance(run)))
            if size < 1:
                return
            self._measure(run, place, [run.proposed.popleft() for _ in range(size)])

    def _measure(self, run: TaskRun, place: Place, batch: list[Candidate]) -> None:
        run.in_flight += len(batch)
        self._send(run, place, "measure", batch, run.ledger.best, batch=batch)

    def _send(self, run: TaskRun, place: Place, method: str, *arguments: Any, batch: list[Candidate]) -> None:
        load = len(batch) or self._batch_size  # which may change before the reply, as nodes come and go
        self._load[place] += load
        then = partial(self._measured, run, place, batch, load)
        self._fleet.call(place[0], method, run.task, place[1], *arguments, then=then)

    def _measured(self, run: TaskRun, place: Place, batch: list[Candidate], load: int, reply: Reply) -> None:
        """Of a batch, or with none, of a final."""
        self._load[place] -= load
        run.in_flight -= len(batch)
        if not batch and not run.has_ended:
            run.is_in_final, run.stage = False, "searching"
        if reply.lost:
            run.proposed.extendleft(reversed(batch))
            self._setback(run, "its workers keep dying", at_once=BATCHES_PER_SLOT * self._batch_size * len(self.places))
        elif reply.error:
            self.end(run, explained(reply.error))
        else:
            self._record(run, reply.value.records, is_final=not batch)
            run.baseline = min(run.baseline, reply.value.preview.baseline)
            run.roofline = run.roofline or reply.value.preview.roofline
            if reply.value.unbuilt and not run.has_ended:
                self._measure(run, place, reply.value.unbuilt)
            member, waited = place[0], reply.value.waited
            self.clock.seconds -= max(0, waited - member.waited) / len({each for each, _ in self.places} | {member})
            member.waited = max(member.waited, waited)

    def _record(self, run: TaskRun, records: list[Any], is_final: bool) -> None:
        for record in records:
            if record["kind"] == "final" and run.ledger.history.finals:
                # The newest final names the winner, and this node's clock may be behind another's.
                record["time"] = max(record["time"], run.ledger.history.finals[-1]["time"] + 0.001)
        rows = list(map(record_row, records))
        self._commons.records += rows
        self._commons.workloads[run.id.workload] = run.task.workload
        keys = run.ledger.add(records, rows)
        run.seen.difference_update(keys)
        run.setbacks = 0
        if is_final:
            run.has_held_final = any(record["kind"] == "final" for record in records)
        else:
            run.outcomes.update(record["outcome"] for record in records)
            run.searchers.tell(keys)

    def _conclude(self, run: TaskRun) -> None:
        if run.stage != "searching" or run.searchers.asked or run.in_flight:
            return
        if self._allowance(run) >= 1 and (run.proposed or not run.is_exhausted):
            return
        run.is_exhausted = True
        run.proposed.clear()
        if run.common and run.shortlist is None:
            run.shortlist = common_configs.shortlist(run.ledger.trials.values(), run.most_trials, run.common)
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
        self._commons.save()
        if run.outcomes and not self._recorder.backlog:
            with suppress(UnavailableError):
                if self._store.has_changed(run.id, run.ledger.history):
                    history = self._store.history(run.id)
                    run.ledger.trials.clear()
                    run.ledger = Ledger(run.task, history)

    def _setback(self, run: TaskRun, reason: str, at_once: int) -> None:
        """One death may fail its searchers and that many more calls `at_once`."""
        run.setbacks += 1
        if run.setbacks > _MOST_SETBACKS + len(run.searchers.seats) + at_once:
            self.end(run, reason)


def explained(error: BaseException) -> str:
    return str(error) if isinstance(error, FarmError) else f"{type(error).__name__}: {error}"
