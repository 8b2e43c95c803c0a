"""Tests the order in which a node builds candidates that are needed now, and those that are needed later."""

import threading
from contextlib import closing
from queue import Queue
from types import SimpleNamespace

import pytest

from farm.tuners.protocol import Task
from farm.worker.build_threads import BuildThreads
from farm.worker.builds import Builds

TASK = Task({}, (), ())


class HeldBuilds:
    """Stands in for a node's cores. Each build announces itself, and then waits until it is let go."""

    def __init__(self):
        self.started, self._turns = Queue(), threading.Semaphore(0)

    def run(self, factory, call, **limits):
        self.started.put(call.apply_to(SimpleNamespace(_tuner=self, _site=None)))
        assert self._turns.acquire(timeout=20)

    def build(self, task, candidate, site):
        return candidate["n"]

    def next(self):
        """Returns the number of the build that is running, and lets it end."""
        number = self.started.get(timeout=20)
        self._turns.release()
        return number


@pytest.fixture
def node():
    with closing(BuildThreads(1, usable_cores=lambda: 2)) as threads:
        held, factory = HeldBuilds(), SimpleNamespace(warm_up=lambda: None)
        yield SimpleNamespace(held=held, builds=lambda: Builds(factory, held, threads))


def numbered(*numbers):
    return [{"n": number} for number in numbers]


def test_builds_that_are_needed_now_go_before_those_that_are_built_ahead(node):
    first, second = node.builds(), node.builds()
    first.start_ahead(TASK, numbered(0, 1, 2))
    second.start_ahead(TASK, numbered(10, 11))
    second.start(TASK, numbered(11, 12))
    assert [node.held.next() for _ in range(6)] == [0, 11, 12, 1, 2, 10]
    built, _ = first.wait_for_all(TASK, numbered(0, 1, 2))
    assert len(built) == 3 and node.held.started.empty()


def test_a_task_that_has_ended_has_nothing_more_built_ahead(node):
    blocking, ended, later = node.builds(), node.builds(), node.builds()
    blocking.start(TASK, numbered(0))
    ended.start_ahead(TASK, numbered(1, 2))
    later.start_ahead(TASK, numbered(3))
    ended.finish()
    assert [node.held.next() for _ in range(2)] == [0, 3]
