"""Runs the real driver, database and recorder on simulated workers and a simulated clock, with no Ray."""

import heapq
import itertools
import pickle
from contextlib import closing

import pytest

from farm.campaign.placement import needed_toolchains
from farm.campaign.plan import plan_campaign
from farm.cluster.protocol import Reply, Worker, WorkerCall
from farm.database.recorder import Recorder
from farm.database.store import open_store
from farm.driver.driver import Driver, HardwareWait
from farm.tuners.registry import tuners
from farm.worker.node import WorkerNode
from tests.support.plugin.toy_tuner import TUNER
from tests.support.simulated_node import SimulatedWorker, WorkerDiedError


class SimulatedClock:
    """Returns simulated seconds when called, and runs scheduled events as it advances.

    Passing `limit` fails the test, so that a driver that is stuck does not hang it.
    """

    def __init__(self, limit):
        self._now, self._limit = 0.0, limit
        self._events, self._order = [], itertools.count()

    def __call__(self):
        return self._now

    def at(self, time, function, *arguments):
        """Schedules a call. Those that are due together run in the order in which they were scheduled."""
        heapq.heappush(self._events, (time, next(self._order), function, arguments))

    def advance(self, seconds):
        """Moves on to the next event, or by `seconds` if that is sooner, and runs the events that are due."""
        self._now = min(self._now + seconds, max(self._now, self._events[0][0]) if self._events else float("inf"))
        assert self._now <= self._limit, f"the campaign has not ended after {self._limit} simulated seconds"
        while self._events and self._events[0][0] <= self._now:
            _, _, function, arguments = heapq.heappop(self._events)
            function(*arguments)


class SimulatedPool:
    """Implements `WorkerPool` on simulated nodes. Calls and their values are pickled, as they would be by Ray.

    A worker that dies is always replaced while its node is there: unlike the real pool, this one gives up no node.
    """

    def __init__(self, plan, clock):
        self._plan, self._clock = plan, clock
        self.workers, self.unusable, self.hosts = {}, {}, {}
        self.on_join = self.on_loss = None
        self.requests = []  # (time, hardware), for each change in what the autoscaler is asked for
        self._nodes = {}
        self._starting = set()  # of nodes
        self._unanswered = {}  # for each live worker, its calls

    @property
    def is_starting(self):
        return bool(self._starting)

    def poll(self, seconds):
        self._clock.advance(seconds)

    def call(self, worker, function, *arguments, **keywords):
        call = WorkerCall()
        if not worker.is_alive:
            self._clock.at(self._clock(), _deliver, call, Reply(lost=True))
            return call
        self._unanswered[worker][call] = None
        try:
            reply = Reply(_copied(_run(worker.handle, *_copied((function, arguments, keywords)))))
        except WorkerDiedError:
            self._clock.at(worker.handle.reply_time, self._kill, worker)
            return call
        except AssertionError:
            raise
        except Exception as error:
            reply = Reply(error=error)
        self._clock.at(worker.handle.reply_time, self._answer, worker, call, reply)
        return call

    def request_hardware(self, wanted):
        if wanted != (self.requests[-1][1] if self.requests else set()):
            self.requests.append((self._clock(), wanted))

    def add_node(self, node):
        self._nodes[node.name], self.hosts[node.name] = node, node.name
        self._start_worker(node)

    def remove_node(self, node):
        del self._nodes[node.name]
        self._starting.discard(node)
        self.kill_worker(node)

    def kill_worker(self, node):
        if node.name in self.workers:
            self._kill(self.workers[node.name])

    def _start_worker(self, node):
        self._starting.add(node)
        self._clock.at(self._clock() + node.durations.start, self._add_worker, node)

    def _add_worker(self, node):
        if node not in self._starting:
            return
        self._starting.remove(node)
        toolchains = {key: node.toolchain_of(*key) for key in needed_toolchains(self._plan, node.inventory)}
        worker = Worker(node.name, SimulatedWorker(node, self._plan.name, self._clock), node.inventory, toolchains)
        self.workers[node.name], self._unanswered[worker] = worker, {}
        self.on_join(worker)

    def _answer(self, worker, call, reply):
        if worker.is_alive:
            del self._unanswered[worker][call]
            _deliver(call, reply)

    def _kill(self, worker):
        if not worker.is_alive:
            return
        worker.is_alive = False
        del self.workers[worker.node_id]
        if node := self._nodes.get(worker.node_id):
            self._start_worker(node)
        self.on_loss()
        for call in self._unanswered.pop(worker):
            _deliver(call, Reply(lost=True))


def _run(worker, function, arguments, keywords):
    """Runs a function on a simulated worker, whose own methods take the place of WorkerNode's."""
    if getattr(WorkerNode, function.__name__, None) is function:
        return getattr(worker, function.__name__)(*arguments, **keywords)
    return function(worker, *arguments, **keywords)


def _deliver(call, reply):
    if call.callback:
        call.callback(reply)


def _copied(value):
    return pickle.loads(pickle.dumps(value))


class Simulation:
    """Holds one run of a campaign, which starts at second 0 with `nodes`.

    Schedule what happens to the cluster with `clock.at` and the methods of `pool`, and then call `run`.
    """

    def __init__(self, store, campaign, nodes, wait=30, limit=3600):
        self._store, self._plan, self._wait = store, plan_campaign(campaign), HardwareWait(wait, wait)
        self.clock = SimulatedClock(limit)
        self.pool = SimulatedPool(self._plan, self.clock)
        for node in nodes:
            self.pool.add_node(node)

    def run(self, on_progress=lambda describe: None):
        """Runs the campaign, and sets `tasks` to the report of each task, and `problems` to the other failures."""
        with Recorder(self._store, self._store.start_run(self._plan.name, {})) as recorder:
            driver = Driver(self._plan, self.pool, self._store, recorder, self._wait, self.clock)
            driver.run(on_progress)
        self.tasks, self.problems = driver.progress().tasks, driver.problems
        return self

    @property
    def measured(self):
        return sum(task.measured for task in self.tasks)

    def records(self, kind, name=None):
        """Returns the stored records of a kind, from this run and earlier ones, oldest first."""
        return [each for each in self._store.records() if each["kind"] == kind and name in (None, each["name"])]


@pytest.fixture
def simulation(tmp_path, monkeypatch):
    """Returns a function that makes a Simulation of toy entries. Those of one test share a SQLite database."""
    monkeypatch.setitem(tuners(), "toy", TUNER)
    with closing(open_store(f"sqlite:///{tmp_path}/farm.db", create=True)) as store:

        def make(*entries, nodes, wait=30, **settings):
            return Simulation(store, {"workloads": list(entries), **settings}, nodes, wait)

        yield make
