"""Tests parsing and evaluating constraints."""

import pickle
import subprocess
import sys

import pytest

from farm.tuners.space import Constraint

VALUES = {"M": 64, "N": 128, "K": 100, "ZERO": 0, "order": "row", "limit": None, "flag": True}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("M * N <= 8192", True),
        ("M * N < 2 ** 13", False),
        ("32 <= M < N <= 1 << 7", True),
        ("32 <= M < K < 64", False),
        ("K % M == 0 or not flag", False),
        ("cdiv(K, M) == 2 and K // M == 1 and K / M > 1.5", True),
        ("next_power_of_2(K) == next_power_of_2(N) == max(M, N, K)", True),
        ("abs(M - N) == min(M, N) and -M + N >> 1 == 32", True),
        ("order in ['row', 'col'] and M not in (16, 32)", True),
        ("limit is None or limit > 64", True),
        ("limit is not None and limit > 64", False),
        ("(limit or 255) == 255", True),
        ("(M if flag else N) == 64", True),
        ("K % ZERO == 0", False),
        ("  M < N\n  and flag\n", True),
    ],
)
def test_evaluates_like_python(text, expected):
    assert Constraint(text).holds(VALUES) is expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("M <", "invalid syntax"),
        ("M = 3", "invalid syntax"),
        ("", "invalid syntax"),
        ("M.real > 0", "`M.real` is not allowed"),
        ("[m for m in M]", "is not allowed"),
        ("open('file')", "unknown function open"),
        ("cdiv(M) > 1", "cdiv takes 2"),
        ("min(M) > 1", "min takes at least 2"),
        ("+".join(["M"] * 5000), "nested too deeply"),
        (3, "expected a string"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_text_is_refused_when_parsed(text, cause):
    with pytest.raises(ValueError, match=cause):
        Constraint(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("limit <= 128", "at limit=None"),
        ("M ** N ** K > 0", "too large"),
        ("order * N", "only numbers"),
        ("Q > 1", "unknown name Q"),
    ],
)
def test_what_cannot_be_evaluated_says_why(text, cause):
    with pytest.raises(ValueError, match=cause):
        Constraint(text).holds(VALUES)


def test_names_are_checked_without_values():
    constraint = Constraint("cdiv(K, BLOK_K) >= num_stages")
    assert constraint.names == {"K", "BLOK_K", "num_stages"}
    with pytest.raises(ValueError, match=r"unknown name BLOK_K \(did you mean BLOCK_K\?\)"):
        constraint.check_names(["K", "BLOCK_K", "num_stages"])


def test_pickles():
    assert pickle.loads(pickle.dumps(Constraint("M < N"))).holds(VALUES)


def test_planning_and_exhaustive_search_import_no_numerical_library():
    program = """
import sys
from farm.tuners.space import Search, Space
assert len(Search(Space({"a": [1, 2, 4]}, constraints=["a > 1"]), budget=8).propose(1)) == 1
assert not {"numpy", "scipy", "sklearn"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
