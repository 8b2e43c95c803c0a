"""Tests that encoded candidates pass through the driver unchanged."""

import pickle

import pytest

from farm.canonical import canonical, digest, encoded
from farm.cluster import measuring, transit
from farm.database.rows import record_row
from farm.errors import InputError
from farm.worker.node import Results
from tests.support.records import trial

CANDIDATES = [{"split": 1}, {"split": True}, {"split": 1.0}]  # equal in Python, and three kernels


class FakeNode:
    """Returns candidates out of order: one as it came, one as a copy, and one as unbuilt."""

    def propose(self, *_):
        return CANDIDATES

    def measure(self, task, slot, candidates, best, is_eager):
        assert list(map(canonical, candidates)) == list(map(canonical, CANDIDATES))
        first, second, third = candidates
        return Results([trial(0, best, candidate=third), trial(0, best, candidate=dict(second))], 0, [first])


def sent(value):
    return pickle.loads(pickle.dumps(value))


def test_each_record_keeps_its_own_candidate_on_the_way_through_the_driver():
    proposals = sent(transit.propose(FakeNode(), "task", "hardware", None, [], 3, 0))
    assert list(map(digest, proposals)) == list(map(digest, CANDIDATES))
    results = sent(measuring.measure(FakeNode(), "task", "slot", proposals, 5.0))
    for row, record, candidate in zip(results.rows, results.records, CANDIDATES[:0:-1], strict=True):
        assert row == record_row(record | {"candidate": candidate})
    assert list(map(digest, results.unbuilt)) == [digest(CANDIDATES[0])]


def test_an_encoded_candidate_is_checked_like_any_other():
    with pytest.raises(InputError, match="malformed trial: candidate"):
        record_row(trial(0, 5.0, candidate=encoded([1])))
