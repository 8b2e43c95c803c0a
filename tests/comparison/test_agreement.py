import math

import pytest

from farm.comparison.agreement import check_agreement
from tests.support.runs import run


def printed(stock, farm):
    """Compares outputs, of which each side has one, or a list with one for each run."""
    sides = ([run(output=text) for text in (each if isinstance(each, list) else [each] * 3)] for each in (stock, farm))
    return check_agreement(*sides)


@pytest.mark.parametrize(
    ("stock", "farm"),
    [
        ("loss 2.3041\r\n", "loss 2.3043\n"),
        ("error 1.2e-07", "error 3.6e-07"),
        ("accuracy 0.8", "accuracy 0.7"),
        ("sum 7, in 0.5s", "sum 7, in 0.2s"),
        ('{"sum": 7, "step_seconds": 0.5, "step_ms": 500}', '{"sum": 7, "step_seconds": 0.2, "step_ms": 200}'),
        ("2026-03-01 10:59:58,120 loss 2.5 tok/s: 400", "2026-03-01 11:00:03,007 loss 2.5 tok/s: 900"),
        ("sum 7  120 tokens/s  31 MiB", "sum 7 480 tokens/s  12 MiB"),
        (["rank0 7\nrank1 8", "rank1 8\nrank0 7", "rank0 7\nrank1 8"], "rank1 8\nrank0 7"),
    ],
)
def test_rounding_times_and_the_order_of_ranks_are_no_difference(stock, farm):
    assert printed(stock, farm).status == "agree"


@pytest.mark.parametrize(
    ("stock", "farm"),
    [
        ("loss 2.3041", "loss 2.4041"),
        ("loss 2.3041", "loss nan"),
        ("tokens [1000, 2000]", "tokens [1000, 2001]"),
        ("test PASSED", "test FAILED"),
        (["0.31 sum 7", "0.35 sum 7", "0.32 sum 7"], "0.33 sum 8"),
        ("took 3 s, loss 1.5", "took 2 s, loss 2.5"),
        ("12.5ms loss 1.5", "10.5ms loss 2.5"),
        ("400 tokens/s loss 1.5", "500 tokens/s loss 2.5"),
        ("loss 1.5 tokens/s 400", "loss 2.5 tokens/s 500"),
        ("max 1.5 min 0.5", "max 2.5 min 0.5"),
        ("the model's loss: 1.5", "the model's loss: 2.5"),
        ("sentiment of the second member 0.91", "sentiment of the second member 0.12"),
        (["loss 2.3041", "loss 2.3043", "loss 2.3040"], "loss 7.1"),
        (["loss 1.5", "loss 2.5", "loss 0.5"], "loss nan"),
    ],
)
def test_another_result_is_quoted(stock, farm):
    agreement = printed(stock, farm)
    assert agreement.status == "differ" and repr(farm) in agreement.detail


def test_one_wrong_run_is_a_difference():
    assert printed("loss 1.5", ["loss 1.5", "loss 9.5", "loss 1.5"]).status == "differ"
    assert printed("PASSED", ["PASSED", "PASSED", "FAILED"]).status == "differ"
    right, wrong = run(elements=[[1.0]]), run(elements=[[2.0]])
    assert check_agreement([right] * 3, [right, wrong, right]).status == "differ"


def test_ranks_that_once_print_in_another_order_are_no_difference():
    usual, swapped = (run(output=text, elements=[[1.0], [2.0]]) for text in ("sum 7\nsum 8", "sum 8\nsum 7"))
    assert check_agreement([usual] * 3, [usual, swapped, usual]).status == "agree"


def test_what_varies_without_the_winners_proves_nothing():
    assert printed(["loss 1.5", "loss 2.5", "loss 0.5"], "loss 9.5").status == "unknown"
    assert printed("tuning scale\nloss 1.5", "loss 1.5").status == "unknown"
    assert printed("", "").status == "unknown"


@pytest.mark.parametrize(
    ("stock", "farm", "status"),
    [
        ([[[1.0, 0.0, math.nan]]] * 2, [[1.001, 0.001, math.nan]], "agree"),
        ([[[1.0, 2.0, -1e30]]] * 2, [[1.0, 3.0, -1e30]], "differ"),
        ([[[1.0, 2.0]]] * 2, [[1.0, math.nan]], "differ"),
        ([[[1.0, 2.0]], [[5.0, 2.0]]], [[9.0, 2.0]], "unknown"),
        ([[[1.0], [2.0]]] * 2, [[2.0], [1.0]], "agree"),
        ([[[1.0], [2.0]]] * 2, [[1.0], [1.0]], "differ"),
    ],
)
def test_the_tensors_of_every_rank_are_compared_where_stock_runs_repeat_them(stock, farm, status):
    agreement = check_agreement([run(elements=each) for each in stock], [run(elements=farm)] * 2)
    assert agreement.status == status
    assert status != "differ" or agreement.detail.startswith("y of scale N=8")


@pytest.mark.parametrize(("output", "status"), [("sum 7.25", "agree"), ("ran 3 steps", "differ")])
def test_a_kernels_argument_may_be_scratch_if_the_printed_results_agree(output, status):
    stock, farm = ([run(output=output, elements=[each])] * 2 for each in ([7.25, 0.0], [3.0, 4.25]))
    agreement = check_agreement(stock, farm)
    assert agreement.status == status and "y of scale N=8 has other values" in agreement.detail
