"""Tests how a record's JSON is encoded, and how deeply it may be nested."""

import pytest

from farm.canonical import canonical, digest
from farm.database.rows import record_row, workload_row
from farm.errors import InputError
from tests.support.records import final, trial, workload


def nested(depth, text):
    value = text
    for level in range(depth):
        value = [text, value, []] if level % 2 else {text: value}
    return value


def test_a_trial_is_stored_as_canonical_json():
    record = trial(1, 1e-5, a={"candidate": 0}, candidate={"z": [1.0, True], "é": None}, candidates="é")
    row = record_row(record)
    assert (row.body, row.candidate) == (canonical(record), digest(record["candidate"]))


@pytest.mark.parametrize("text", ["", "[[[", "]}]", '"]', "\\", '\\"['])
def test_depth_ignores_brackets_in_strings(text):
    record_row(trial(1, 5.0, extra=nested(99, text)))
    with pytest.raises(InputError, match="nested more than 100 deep"):
        record_row(trial(1, 5.0, extra=nested(100, text)))


def test_a_candidate_that_contains_itself_is_refused():
    record = trial(1, 5.0)
    record["candidate"]["self"] = record["candidate"]
    with pytest.raises(InputError, match="contains itself"):
        record_row(record)


@pytest.mark.parametrize("fields", [{"slowdown": "x"}, {"slowdown": 0}, {"repeats": [1]}, {"finalists": []}])
def test_a_final_that_would_break_a_reader_is_refused(fields):
    with pytest.raises(InputError, match=r"malformed final: .*(slowdown|repeats|finalist)"):
        record_row(final({1: 5.0}, **fields))


@pytest.mark.parametrize("work", ["x", {"flops": 1}, {"flops": "many", "bytes": 1, "dtype": "float32"}])
def test_a_workload_with_malformed_work_is_refused(work):
    with pytest.raises(InputError, match="malformed workload: work"):
        workload_row(workload(work=work))


def test_a_malformed_heuristic_is_refused_unless_its_format_is_unknown():
    heuristic = {"id": "h", "time": 1.0, "kind": "heuristic"}
    record_row(heuristic | {"format": 99})
    with pytest.raises(InputError, match="malformed heuristic: subject"):
        record_row(heuristic | {"format": 1})
