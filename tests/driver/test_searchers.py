"""Tests how many searchers a task gets, and which are asked."""

import math

from farm.driver.searchers import Searchers


def grown(most, cores, trials=math.inf):
    searchers = Searchers(most)
    searchers.grow(cores, trials)
    return searchers


def test_the_number_of_searchers_follows_the_cores_the_budget_and_the_tuner():
    counts = [len(grown(*each).states) for each in [(32, 2), (32, 4), (32, 16), (32, 16, 3), (1, 16), (32, 0.1)]]
    assert counts == [1, 2, 6, 3, 1, 1]


def test_a_late_searcher_needs_a_budget_worth_catching_up_for_and_is_not_counted_as_initial():
    searchers = grown(32, 4)
    searchers.grow(16, 20)
    assert len(searchers.states) == 2
    searchers.grow(16, 200)
    assert [state.index for state in searchers.states] == list(range(6)) and searchers.initial_count == 2


def test_a_searcher_that_proposed_nothing_waits_for_a_new_result():
    searchers = grown(2, 16)
    first, second = searchers.states
    first.record_reply(0, in_flight=5)
    second.record_reply(8, in_flight=5)
    assert searchers.ready(in_flight=5) == [second]
    assert searchers.ready(in_flight=0) == [first, second]
    searchers.add_results(["a result"])
    assert searchers.ready(in_flight=4) == [first, second]


def test_the_space_ends_when_all_searchers_have_ended():
    searchers = grown(2, 16)
    searchers.states[0].record_reply(None, in_flight=0)
    assert not searchers.have_ended
    searchers.states[1].record_reply(None, in_flight=0)
    assert searchers.have_ended
