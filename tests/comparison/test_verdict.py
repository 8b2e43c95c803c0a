import json
import re

import pytest

from farm.comparison.report import sum_up
from farm.comparison.verdict import verdict
from tests.support.runs import run, turns


@pytest.mark.parametrize(
    ("runs", "is_significant", "words"),
    [
        (turns(farm={"steady": 0.5}), True, "make the steady work 2.00x as fast .* The whole run is 1.14x as fast"),
        (turns(), False, "^Nothing to gain here"),
        (turns(farm={"steady": 1.25}), False, "slower: 0.80x"),
        (turns(farm={"steady": 0.9}, noise=0.2), False, "too noisy"),
        (turns(farm={"start_up": 1.0}), False, "start-up alone.* Start-up takes 1.00 s in place of 3.00 s"),
        (turns(farm={"steady": 0.5, "start_up": 9.0}), True, "Start-up takes 9.00 s .* whole run is 0.42x"),
        (turns(farm={"steady": 0.5, "lookups": []}), False, "no winner for what this program runs"),
        (turns(farm={"steady": 0.5, "calls": 50}), False, "different work, 100 calls .* and 50"),
        (turns({"lookups": [True]}, {"steady": 0.5}), False, "names a folder of winners itself"),
        (turns({"output": "loss 1.0"}, {"steady": 0.5, "output": "loss 2.0"}), True, "^The results differ"),
        (turns({"calls": 0, "steady": 0}, {"calls": 0, "steady": 0, "start_up": 1}), False, "launched no Triton"),
    ],
)
def test_only_a_gain_that_the_winners_caused_is_significant(runs, is_significant, words):
    comparison = sum_up(runs)
    figures = json.loads(json.dumps(comparison.as_json(), allow_nan=False))
    assert figures["significant"] is is_significant and re.search(words, verdict(comparison))
    assert figures["speedup"] == pytest.approx(figures["stock_seconds"] / figures["farm_seconds"])
    assert is_significant or not any(kernel["significant"] for kernel in figures["kernels"])


def test_first_runs_are_reported_apart_and_count_in_no_round():
    runs = turns()
    runs.stock[0] = run(steady=5.0, start_up=265.0)
    comparison = sum_up(runs)
    assert comparison.rounds == 6 and comparison.whole.speedup == pytest.approx(1, abs=0.01)
    assert "With empty caches, one run took 4.00 s in place of 270 s" in verdict(comparison)


def test_one_slow_first_run_is_no_gain_where_later_runs_vary_as_much():
    runs = turns()
    runs.stock[0] = runs.farm[3] = run(start_up=30.0, lookups=[])
    assert "empty caches" not in verdict(sum_up(runs))


def test_a_program_that_resumes_from_its_own_files_gets_no_verdict():
    runs = turns({"calls": 2}, {"calls": 2})
    runs.farm[0] = run(calls=100, lookups=[True])
    assert "not resume from files" in verdict(sum_up(runs))


def test_a_hit_that_only_the_first_run_looks_up_counts_and_so_does_each_miss():
    runs = turns(farm={"lookups": []})
    assert (sum_up(runs).hits, sum_up(runs).misses) == (0, 1)
    runs.farm[0] = run(lookups=[True])
    assert (sum_up(runs).hits, sum_up(runs).misses) == (1, 0)
    runs.farm[0] = run(lookups=[True, False])
    assert (sum_up(runs).hits, sum_up(runs).misses) == (1, 1)


def test_a_search_that_ran_out_of_time_does_not_show_that_there_is_nothing_to_gain():
    words = verdict(sum_up(turns()), is_search_over=False)
    assert words.startswith("No gain so far") and "repeat the command" in words
