"""Hands the tasks of one tuner, class and toolchain to the workers that can run them."""

import math
from collections.abc import Sequence
from typing import Any

from farm.canonical import Encoded
from farm.cluster import measuring, transit
from farm.cluster.protocol import Reply, Worker, WorkerCall
from farm.database.rows import RecordRow, record_row
from farm.driver import budget, common_configs
from farm.driver.active_tasks import ActiveTasks
from farm.driver.building_ahead import BuildingAhead
from farm.driver.queue_slots import QueueSlots, WorkerSlot
from farm.driver.releases import Releases
from farm.driver.searchers import SearcherState
from farm.driver.shared_state import SharedState
from farm.driver.task_run import TaskRun
from farm.errors import FarmError
from farm.hardware.classes import HardwareClass
from farm.measure.gains import gain_of
from farm.records.types import Toolchain, dispute, slowdown_of
from farm.tuners.entry import Budget
from farm.tuners.protocol import Knowledge
from farm.worker.node import Results, SearcherLostError, WorkerNode
from farm.worker.runner import DisputedTaskError

_LARGEST_PROPOSAL = 256
_MAX_RETRIES = 12


class TaskQueue:
    """Takes each of its tasks from the start of its search to its end.

    It asks the searchers for candidates, sends those to slots in batches, records the results, and holds the finals.
    No method waits for a worker: `advance` starts calls, and the `_on_` methods handle their replies.
    """

    def __init__(
        self, tuner: str, hardware: HardwareClass, toolchain: Toolchain, clock: budget.ClassClock, shared: SharedState
    ) -> None:
        self.tuner, self.hardware, self.toolchain = tuner, hardware, toolchain
        self._clock, self._shared, self._pool = clock, shared, shared.pool
        self.runs: dict[str, TaskRun] = {}  # in any stage, by workload key
        self.active = ActiveTasks()
        self._releases = Releases(shared.pool, hardware)
        self._has_time: dict[tuple[Budget, float], bool] = {}  # by budget and deadline, as of the last turn
        self.slots = QueueSlots(hardware, shared.load)
        self._ahead = BuildingAhead(shared.pool, hardware, self.slots, self._releases)

    def refresh_slots(self) -> None:
        """Finds the workers that have this queue's toolchain. Call it when they or their slots have changed."""
        key, workers = (self.tuner, self.hardware), self._pool.workers.values()
        self.slots.set_workers(worker for worker in workers if worker.toolchains.get(key) == self.toolchain)
        self.active.offer_all()

    def start(self, run: TaskRun) -> None:
        """Starts a task's search, from the records that the database already has."""
        run.start_search(self._shared.store.history(run.id))
        self.active.add(run)
        if run.budget.minutes:
            self._has_time.setdefault((run.budget, run.task.deadline), True)
        self._shared.add_aliases(run)
        self._ahead.add(run)

    def advance(self) -> None:
        """Ends the searches that are over, and starts every call that there is room for."""
        active = self.active
        self._notice_deadlines()
        while active.to_finish:
            self._finish_search(active.to_finish.pop())
        if active.may_choose_common:
            for run, common in common_configs.due(self.runs, active):
                run.start_common(common)
                active.update(run)
        self._releases.send(self._clock.seconds, at_once=not active)
        if not self.slots:
            return
        self._ahead.send()
        share = math.ceil(active.candidates / len(self.slots))
        while active.to_dispatch and self.slots.open_slot():
            self._dispatch(active.to_dispatch.pop(), share)
        room = self.slots.capacity + self.slots.lookahead - self.slots.total_load - active.unsent
        while active.to_refill and room > 0:
            room -= self._request_candidates(run := active.to_refill.pop())
            if not run.proposed:  # or else it is looked at when a slot has room
                active.check_if_over(run)

    def end(self, run: TaskRun, error: str | None = None) -> None:
        """Marks a task as done, or with an `error` as failed, and frees what the driver and the workers hold for it."""
        if run.has_ended:
            return
        run.stage, run.error = ("failed" if error else "done"), error
        if not error and (winner := run.trials.winner()):
            run.gain = gain_of(winner, run.is_model)
        run.proposed.clear()
        run.searchers.states.clear()
        run.trials.spilled.clear()
        if run in self.active:
            self.active.remove(run)
        self._releases.note_end(run)

    def least_busy_worker(self) -> Worker:
        """Returns the worker that hosts the fewest of this queue's searchers."""
        return min(self.slots.workers, key=self.active.searchers.__getitem__)

    def seconds_left(self, run: TaskRun) -> float:
        return self._seconds_until(run.budget, run.task.deadline)

    def backlog(self) -> int:
        """Returns how many candidates its tasks could have in flight at once. A final counts as a batch."""
        return sum(map(self._backlog, self.active))

    def _seconds_until(self, limit: Budget, deadline: float) -> float:
        return budget.seconds_left(limit, self._clock, len(self.active) / max(1, len(self.slots)), deadline)

    def _backlog(self, run: TaskRun) -> int:
        if run.stage == "final":
            return self.slots.batch_size
        to_come = len(run.proposed) if run.is_exhausted else max(0, self._allowance(run))
        most = min(budget.most_in_flight(run.most_trials, run.trials), _LARGEST_PROPOSAL * run.task.most_searchers)
        return int(max(1, run.in_flight, min(most, run.in_flight + to_come)))

    def _notice_deadlines(self) -> None:
        """Has every task looked at again if some budget's time has run out, or has been given back."""
        has_time = {each: self._seconds_until(*each) > 0 for each in self._has_time}
        if has_time != self._has_time:
            self._has_time = has_time
            for run in self.active:
                self.active.update(run)

    def _allowance(self, run: TaskRun) -> float:
        """Returns how many more trials the task may start now. Common candidates come on top of its budget."""
        if run.pending_common is not None:
            return len(run.proposed) or max(run.common_proposals_left, 1)
        return budget.allowance(run.most_trials, run.trials, run.in_flight, self.seconds_left(run), run.roofline)

    def _request_candidates(self, run: TaskRun) -> int:
        """Asks the task's idle searchers for candidates if it is running out. Returns how many it asked for."""
        searchers, batch_for_each_slot = run.searchers, self.slots.batch_size * len(self.slots)
        # Where tasks compete for time, each keeps batches ready, or the next open slot would go to a lesser task.
        spare = batch_for_each_slot if run.budget.minutes and len(self.active) > 1 else 0
        if run.stage != "searching" or len(run.proposed) >= max(1, spare) or run.is_exhausted:
            return 0
        window = min(self.slots.capacity + spare, budget.most_in_flight(run.most_trials, run.trials))
        unsent = searchers.requested + len(run.proposed)
        room, allowance = window - run.in_flight - unsent, self._allowance(run) - unsent
        if allowance < 1 or 2 * room < min(self.slots.batch_size, window / 2, allowance):
            return 0  # too few to be worth a call
        searchers.grow(self.slots.cores / len(self.active), allowance)
        most_each = min(batch_for_each_slot, _LARGEST_PROPOSAL)
        left = wanted = int(min(room, allowance, most_each * len(searchers.states)))
        ready = searchers.ready(run.in_flight)
        for asked, searcher in enumerate(ready):
            if count := min(math.ceil(left / (len(ready) - asked)), most_each):
                self._propose(run, searcher, count)
                left -= count
        return wanted - left

    def _propose(self, run: TaskRun, searcher: SearcherState, count: int) -> None:
        """Sends a searcher the latest results, and asks it for candidates. A new or lost one is built first."""
        knowledge = None
        if not (searcher.worker and searcher.worker.is_alive and searcher.worker.slots(self.hardware)):
            searcher.worker = self.least_busy_worker()
            searcher.unobserved = []
            knowledge = self._knowledge(run, searcher.index)
        results = run.trials.spilled.for_sending(searcher.unobserved)
        searcher.unobserved, searcher.requested = [], count
        self.active.recount(run)
        self._releases.note_use(run, searcher.worker)
        call = self._pool.call(
            searcher.worker, transit.propose, run.task, self.hardware, knowledge, results, count, searcher.index
        )
        call.then(lambda reply: self._on_proposals(run, searcher, reply))

    def _knowledge(self, run: TaskRun, index: int) -> Knowledge:
        """Returns what a searcher is built from. Only the first gets seeds, or each would propose them."""
        seeds, related = self._shared.warm_start(run, self.slots.are_many) if index == 0 else ([], [])
        if run.pending_common:
            seeds = list(run.pending_common.values())
        trials = run.trials.spilled.for_sending()
        return Knowledge(trials, seeds, related, run.most_trials, (index, run.searchers.initial_count))

    def _on_proposals(self, run: TaskRun, searcher: SearcherState, reply: Reply[list[Encoded] | None]) -> None:
        searcher.requested = 0
        if reply.lost or isinstance(reply.error, SearcherLostError):
            searcher.worker = None
            self._count_retry(run, f"the search keeps dying: {reply.error or 'its worker was lost'}")
        elif reply.error:
            self.end(run, error_message(reply.error))
        elif not run.has_ended:
            searcher.record_reply(None if reply.value is None else run.accept(reply.value), run.in_flight)
            run.is_exhausted |= run.searchers.have_ended
        self.active.update(run)

    def _dispatch(self, run: TaskRun, share: int) -> None:
        """Sends the task's final, or batches of its proposed candidates, to slots that have room.

        No batch exceeds `share`, one slot's part of all the work, so that a little work still uses every slot.
        """
        if run.stage == "final" and not run.is_final_in_flight and (slot := self.slots.open_slot()):
            self._send_final(run, slot)
        while run.stage == "searching" and run.proposed and (slot := self.slots.open_slot()):
            most = min(self.slots.batch_size, self.slots.room_at(slot), share)
            size = int(min(most, len(run.proposed), self._allowance(run)))
            if size < 1:
                self.active.recount(run)
                return self.active.check_if_over(run)
            self._send_batch(run, slot, [run.proposed.popleft() for _ in range(size)])
        self.active.update(run)

    def _send_batch(self, run: TaskRun, slot: WorkerSlot, batch: Sequence[transit.Proposal]) -> None:
        run.in_flight += len(batch)
        is_eager = not self.slots.are_many
        call = self._pool.call(slot.worker, measuring.measure, run.task, slot.slot, batch, run.trials.best, is_eager)
        self._occupy(slot, call, run, batch)

    def _send_final(self, run: TaskRun, slot: WorkerSlot) -> None:
        run.is_final_in_flight = True
        finalists, incumbents = run.trials.finalists()
        call = self._pool.call(slot.worker, WorkerNode.final, run.task, slot.slot, finalists, incumbents)
        self._occupy(slot, call, run, [])

    def _occupy(self, slot: WorkerSlot, call: WorkerCall[Any], run: TaskRun, batch: Sequence[transit.Proposal]) -> None:
        """Adds a call to its slot's load until it replies. A final, which has no batch, counts as a full one."""
        load = len(batch) or self.slots.batch_size  # that size may change before the reply, as nodes come and go
        self._shared.load.add(slot, load)
        self._releases.note_use(run, slot.worker)

        def on_reply(reply: Reply[Results]) -> None:
            self._shared.load.add(slot, -load)
            self._on_results(run, slot, batch, reply)
            self.active.update(run)

        call.then(on_reply)

    def _on_results(
        self, run: TaskRun, slot: WorkerSlot, batch: Sequence[transit.Proposal], reply: Reply[Results]
    ) -> None:
        """Handles a worker's reply. An empty batch means that it ran a final."""
        run.in_flight -= len(batch)
        if not batch and not run.has_ended:
            run.is_final_in_flight, run.stage = False, "searching"
        if reply.lost:
            run.proposed.extendleft(reversed(batch))
            self._count_retry(run, "its workers keep dying", other_calls=self.slots.capacity)
        elif reply.error:
            if isinstance(reply.error, DisputedTaskError) and not run.has_ended:
                self._shared.records.append(record_row(dispute(run.id, str(reply.error))))
            self.end(run, error_message(reply.error))
        else:
            results = reply.value
            assert results
            self._clock.note_result()
            self._record(run, results.records, results.rows if isinstance(results, measuring.EncodedResults) else None)
            run.baseline = min(run.baseline, results.preview.baseline)
            run.roofline = run.roofline or results.preview.roofline
            if results.unbuilt and not run.has_ended:
                self._send_batch(run, slot, results.unbuilt)  # that worker is still building them
            self._discount_wait(slot.worker, results.waited)

    def _record(self, run: TaskRun, records: list[Any], rows: list[RecordRow] | None) -> None:
        """Adds a reply's records to the task, and to the next save. Those of a final come without `rows`."""
        is_final = rows is None
        if rows is None:
            for record in records:
                if record["kind"] == "final":
                    run.trials.place_in_history(record)
            rows = list(map(record_row, records))
        self._shared.records += rows
        if not run.outcomes:
            self._shared.workloads[run.id.workload] = run.task.workload
        keys = run.trials.add(records, rows)
        run.seen.difference_update(keys)
        run.retries = 0
        if is_final:
            run.has_held_final = any(record["kind"] == "final" for record in records)
        else:
            run.outcomes.update(record["outcome"] for record in records)
            run.busy_trials += sum(slowdown_of(record) > 1 for record in records if "slowdown" in record)
            run.searchers.add_results(keys)

    def _discount_wait(self, worker: Worker, waited: float) -> None:
        """Takes a worker's wait for other campaigns off the class's clock, in proportion to its share of the workers.

        `waited` is the worker's total so far, and replies may arrive out of order.
        """
        if waited > worker.waited:
            share = (waited - worker.waited) / len({*self.slots.workers, worker})
            self._clock.seconds = max(0, self._clock.seconds - share)
            worker.waited = waited

    def _finish_search(self, run: TaskRun) -> None:
        """Moves a task on, if its search is over: to its common candidates, then to its final, then to its end."""
        if run.stage != "searching" or run.searchers.requested or run.in_flight:
            return
        if self._allowance(run) >= 1 and (run.proposed or not run.is_exhausted):
            return self.active.offer(run)
        run.end_search()
        if run.common and run.shortlist is None:
            run.shortlist = common_configs.shortlist(run.trials.spilled.values(), run.most_trials, run.common)
        if run.common and run.pending_common is None:
            return self.active.recount(run)  # until its family's other shapes are searched
        if not run.has_held_final:
            self._shared.reload_trials(run)
        if not run.has_held_final and run.trials.needs_final():
            run.stage = "final"
            self.active.update(run)
        else:
            self.end(run, None if run.trials.winner() else run.trials.why_no_winner())

    def _count_retry(self, run: TaskRun, error: str, other_calls: int = 0) -> None:
        """Counts a lost call, and fails the task with `error` after too many with no result between them.

        The limit allows for one death losing a call to each searcher, and up to `other_calls` more.
        """
        run.retries += 1
        if run.retries > _MAX_RETRIES + len(run.searchers.states) + other_calls:
            self.end(run, error)


def error_message(error: BaseException) -> str:
    """Returns an error's message for the user, with its type unless it is one of farm's own."""
    return str(error) if isinstance(error, FarmError) else f"{type(error).__name__}: {error}"
