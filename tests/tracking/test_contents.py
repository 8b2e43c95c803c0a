"""Tests how failures are grouped, and that the descriptions of runs are short and hold no user's markup."""

from farm.records.history import History
from farm.tracking.contents import failures_by_cause
from farm.tracking.notes import campaign_note, task_note
from tests.support.records import final, trial

LONGEST_TAG = 5000


def test_a_cause_loses_its_numbers_only_where_they_differ():
    errors = ["needs 7 bytes", "needs 8 bytes", "needs 7 bytes", "not a power of 2", "not a power of 2"]
    groups = failures_by_cause([trial(1, outcome="build_error", error=error) for error in errors])
    assert [(each["cause"], each["count"]) for each in groups] == [("needs N bytes", 3), ("not a power of 2", 2)]


def test_notes_fit_a_tag_and_keep_users_text_inside_code():
    markup = "x\r![x](y)" * 30
    won = final({1: 5.0})
    won["finalists"][0]["candidate"] = {f"{markup}{number}": 1 for number in range(500)}
    failures = [{"count": 1, "outcome": "crash", "cause": markup}] * 20
    tasks = [(markup, {"microseconds": 5.0})] * 500
    for note in (task_note(History([won], []).winner(), failures), campaign_note(tasks, None, "#/run", [])):
        assert len(note) <= LONGEST_TAG and "... (see " in note
        assert {line[:4] for line in note.splitlines() if "![x]" in line} == {"    "}
