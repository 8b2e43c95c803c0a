"""Tests which candidate wins, given a task's finals, wrong trials and revocations."""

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


def test_a_corrected_check_lifts_the_bar_only_on_the_same_inputs():
    assert winner([trial(1), final({1: 5.0}, check=CORRECTED)]) == 1
    assert winner([trial(1), final({1: 5.0}, check=CORRECTED | {"inputs": ["easier"]})]) is None
    assert winner([final({1: 5.0}), trial(1, check=CORRECTED)]) is None


def test_revocations_name_records_candidates_or_a_nodes_time():
    older, newer = final({1: 5.0}, node="good"), final({2: 4.0, 3: 5.0}, node="bad")
    candidate = {"workload": newer["workload"], "candidate": digest({"BLOCK": 2})}
    assert winner([older, newer], [revocation(records=[newer["id"]])]) == 1
    assert winner([older, newer], [revocation(node="bad", since=newer["time"] - 1)]) == 1
    assert winner([older, newer], [revocation(node="bad", until=newer["time"] - 1)]) == 2
    assert winner([older, newer], [revocation(**candidate)]) == 3
    assert winner([older, newer], [revocation(**candidate, hardware=GPU)]) == 2
