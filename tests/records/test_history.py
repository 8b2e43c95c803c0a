"""Tests which candidate wins, given a task's finals, wrong trials and revocations."""

from itertools import permutations

from farm.canonical import digest
from farm.records.history import History
from tests.support.records import CHECK, GPU, final, revocation, trial

CORRECTED = CHECK | {"digest": "corrected"}


def winner(records, revocations=()):
    found = History(records, revocations).winner()
    return found and found.candidate["BLOCK"]


def test_the_newest_final_names_the_winner_whatever_older_times_were():
    assert winner([trial(1, 1.0)]) is None
    assert winner([final({1: 5.0}), final({2: 50.0, 1: 60.0})][::-1]) == 2


def test_one_wrong_result_bars_a_candidate_and_the_runner_up_is_served():
    assert winner([final({1: 5.0, 2: 6.0}), trial(1), trial(1, 4.0)]) == 2
    assert winner([trial(1), final({1: 5.0})]) is None


def held_after(earlier, times, check):
    """Returns the records followed by a final that was held in knowledge of them."""
    return [*earlier, final(times, check=check, overrules=History(earlier).overruled_by(check))]


def under_every_clock(records):
    """Returns the winners that the records give with their times in every order."""
    orders = permutations(range(len(records)))
    return {winner([record | {"time": time} for record, time in zip(records, each, strict=True)]) for each in orders}


def test_a_corrected_check_lifts_the_bar_only_on_the_same_inputs_whatever_the_clocks():
    assert under_every_clock(held_after([trial(1)], {1: 5.0}, CORRECTED)) == {1}
    assert under_every_clock(held_after([trial(1)], {1: 5.0}, CORRECTED | {"inputs": ["easier"]})) == {None}


def test_no_clock_lifts_a_wrong_result_that_the_final_did_not_know():
    assert under_every_clock([final({1: 5.0}), trial(1, check=CORRECTED)]) == {None}
    assert under_every_clock([final({1: 5.0, 2: 6.0}), trial(1, check=CORRECTED)]) == {2}


def test_a_disputed_final_gives_way_to_the_check_that_disputes_it_whatever_the_clocks():
    corrected = [trial(1, check=CORRECTED), final({3: 7.0}, check=CORRECTED)]
    assert under_every_clock([final({1: 5.0, 2: 6.0}), *corrected]) == {3}


def test_a_wrong_result_stands_again_once_its_check_is_used_again():
    lenient = held_after([trial(1), final({2: 6.0})], {1: 5.0}, CORRECTED)
    assert winner(lenient) == 1
    assert under_every_clock([*lenient, final({2: 6.0})]) == {2}


def test_revocations_name_records_candidates_or_a_nodes_time():
    older, newer = final({1: 5.0}, node="good"), final({2: 4.0, 3: 5.0}, node="bad")
    candidate = {"workload": newer["workload"], "candidate": digest({"BLOCK": 2})}
    assert winner([older, newer], [revocation(records=[newer["id"]])]) == 1
    assert winner([older, newer], [revocation(node="bad", since=newer["time"] - 1)]) == 1
    assert winner([older, newer], [revocation(node="bad", until=newer["time"] - 1)]) == 2
    assert winner([older, newer], [revocation(**candidate)]) == 3
    assert winner([older, newer], [revocation(**candidate, hardware=GPU)]) == 2
