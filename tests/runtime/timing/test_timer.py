"""What counts as start-up and as steady time, on a fake clock."""

import multiprocessing
import os
import sys
from types import SimpleNamespace

import pytest

from farm.runtime.timing import TIMING_VARIABLE, timer
from farm.runtime.timing.log import read_timing
from farm.runtime.timing.timer import Entry, Stopwatch, note_lookup, start_up, stopwatch


class Clock:
    now = 100.0

    def spend(self, seconds):
        self.now += seconds

    def call(self, entry, seconds, watch=None):
        (watch or stopwatch()).call(entry, lambda: self.spend(seconds), lambda _: {})


@pytest.fixture
def clock(tmp_path, monkeypatch):
    clock = Clock()
    monkeypatch.setenv(TIMING_VARIABLE, str(tmp_path))
    monkeypatch.setattr(timer, "monotonic", lambda: clock.now)
    stopwatch.cache_clear()
    yield clock
    stopwatch.cache_clear()


def entry(name, on_gpu=False):
    return Entry(name, name, is_tunable=True, on_gpu=on_gpu)


def test_first_calls_and_compilations_are_start_up_wherever_they_come(clock, tmp_path):
    small, large = entry("small"), entry("large")
    with start_up(small):
        note_lookup(is_hit=True)
        clock.spend(50)
    clock.spend(20)  # loading the data
    for seconds in (30, 1, 1):
        clock.call(small, seconds)
    clock.spend(4)  # work of the program's own
    for seconds in (40, 2):
        clock.call(large, seconds)
    stopwatch().call(small, start_up()(lambda: clock.spend(60)), lambda _: {})  # a later call that compiles
    timing = read_timing(tmp_path)
    assert timing.steady_seconds == 1 + 1 + 4 + 2
    found = {key: (each.calls, each.seconds_per_call, each.lookups) for key, each in timing.entries.items()}
    assert found == {"small": (4, 1, {True}), "large": (2, 2, set())}


def test_a_program_that_calls_nothing_twice_has_no_steady_time(clock, tmp_path):
    clock.call(entry("one"), 1)
    clock.spend(5)
    clock.call(entry("two"), 1)
    assert read_timing(tmp_path).steady_seconds == 0


def test_ranks_count_once_and_waiting_for_anothers_compilation_is_start_up(clock, tmp_path):
    for first_call in (10, 30):
        clock.now, watch, step = 100.0, Stopwatch(tmp_path), entry("step")
        clock.call(step, first_call, watch)
        clock.now = 130.0  # a barrier
        clock.call(step, 2, watch)
    timing = read_timing(tmp_path)
    assert timing.steady_seconds == 2 and timing.entries["step"].calls == 4


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("ending", "steady"), [(lambda: None, 1 + 5), (lambda: os._exit(0), 1)])
def test_a_forked_rank_keeps_its_own_counts_however_it_ends(clock, tmp_path, ending, steady):
    def rank():
        for seconds in (10, 1):
            clock.call(step, seconds)
        clock.spend(5)
        ending()

    clock.call(step := entry("step"), 10)
    (process := multiprocessing.get_context("fork").Process(target=rank)).start()
    process.join()
    timing = read_timing(tmp_path)
    assert timing.steady_seconds == steady and timing.entries["step"].calls == 3


def test_a_gpu_is_waited_for_only_at_first_calls_and_few_calls_stand_for_all(clock, tmp_path, monkeypatch):
    waits, events = [], []

    def event(enable_timing):
        events.append(made := SimpleNamespace(at=clock.now, record=lambda: None, query=lambda: True))
        made.elapsed_time = lambda later: 1000 * (later.at - made.at)
        return made

    stream = SimpleNamespace(synchronize=lambda: waits.append(clock.now))
    cuda = SimpleNamespace(Event=event, current_stream=lambda: stream, is_current_stream_capturing=lambda: False)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    kernel = entry("kernel", on_gpu=True)
    for number in range(5000):
        clock.call(kernel, 1 if number < 2500 else 3)
    stopwatch()._has_finished = True  # the fake device is gone by the time that Python exits
    assert len(waits) == 2 and len(events) < 300
    assert read_timing(tmp_path).entries["kernel"].seconds_per_call == pytest.approx(2, rel=0.05)
