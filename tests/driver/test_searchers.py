import math

from farm.driver.searchers import Searchers


def seated(most, cores, trials=math.inf):
    searchers = Searchers(most)
    searchers.grow(cores, trials)
    return searchers


def test_their_number_follows_the_cores_the_budget_and_the_tuner():
    counts = [len(seated(*each).seats) for each in [(32, 2), (32, 4), (32, 16), (32, 16, 3), (1, 16), (32, 0.1)]]
    assert counts == [1, 2, 6, 3, 1, 1]


def test_a_latecomer_needs_a_budget_worth_catching_up_for_and_is_no_founder():
    searchers = seated(32, 4)
    searchers.grow(16, 20)
    assert len(searchers.seats) == 2
    searchers.grow(16, 200)
    assert [seat.index for seat in searchers.seats] == list(range(6)) and searchers.founders == 2


def test_one_that_had_nothing_waits_for_news():
    searchers = seated(2, 16)
    first, second = searchers.seats
    first.answered(0, in_flight=5)
    second.answered(8, in_flight=5)
    assert searchers.ready(in_flight=5) == [second]
    assert searchers.ready(in_flight=0) == [first, second]
    searchers.tell(["a result"])
    assert searchers.ready(in_flight=4) == [first, second]


def test_the_space_ends_when_all_have_ended():
    searchers = seated(2, 16)
    searchers.seats[0].answered(None, in_flight=0)
    assert not searchers.have_ended
    searchers.seats[1].answered(None, in_flight=0)
    assert searchers.have_ended
