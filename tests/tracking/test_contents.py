"""Tests how failures are grouped, and that the descriptions of runs are short and hold no user's markup."""

from farm.database.outbox import Run
from farm.measure.gains import Gain
from farm.records.history import History
from farm.tracking.contents import campaign_metrics, failures_by_cause, task_page, with_gains
from farm.tracking.notes import campaign_note, task_note
from tests.support.records import CPU, GPU, final, trial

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
    gain = Gain(5.0, 2.0, 1.5, markup, is_busy=True)
    campaign = campaign_note([(markup, gain)] * 500, [markup] * 20, "#/run" + "0" * 60, ["convergence.png"] * 4)
    for note in (task_note(History([won], []).winner(), gain, "converged", failures), campaign):
        assert len(note) <= LONGEST_TAG and "... (see " in note
        assert {line[:4] for line in note.splitlines() if "![x]" in line} == {"    "}


def test_a_run_that_stored_no_gains_is_summed_up_by_its_whole_model():
    finals = {"encoder": final({1: 80.0}, "encoder", stock=[1]), "encoder/add": final({1: 2.0}, "encoder/add")}
    pages = [task_page(name, History([each]), Run("id"), name == "encoder", {}) for name, each in finals.items()]
    summary = with_gains({"measured": 2}, pages)
    assert campaign_metrics(summary) == {"measured": 2, "speedup": 1.25}
    assert "1 whole model: 1.25x" in summary["findings"][0] and "not measured" in summary["findings"][0]


def test_the_headline_of_several_classes_is_the_lowest():
    gains = [{"hardware": CPU, "speedup": 3.0, "tuning": 2.0}, {"hardware": GPU, "speedup": 1.5, "tuning": None}]
    metrics = campaign_metrics(with_gains({"gains": gains}, []))
    assert metrics == {"speedup": 1.5, f"speedup.{CPU}": 3, f"speedup.{GPU}": 1.5, f"tuning_speedup.{CPU}": 2}
