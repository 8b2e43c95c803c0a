"""Tests the display of a running campaign and its forecasts, with made-up reports and a fake clock."""

import math
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from farm.cli.forecast import Forecast
from farm.cli.progress import print_summary, progress_display
from farm.driver.progress import ClassReport, Progress, Summary, TaskReport
from farm.measure.gains import Gain
from tests.support.records import CPU, GPU, task


def report(name, measured=0, **fields):
    searching = TaskReport(task(name), name, "searching", 0, {}, 40, math.inf, math.inf, None, None, 1.0)
    timed = {"outcomes": {"ok": measured}, "microseconds": 50.0, "baseline_microseconds": 100.0} if measured else {}
    return replace(searching, **timed | fields)


def forecasts(*moments):
    """Returns the seconds left for each task at each moment, given as (time, tasks)."""
    forecast = Forecast()
    return [list(forecast.seconds_left(tasks, now).values()) for now, tasks in moments]


def test_a_trials_budget_is_forecast_from_the_pace_so_far_and_counts_down_between_batches():
    before, after = [report("a"), report("b", reused=20)], [report("a", 10), report("b", reused=20)]
    assert forecasts((0, before), (20, after), (25, after), (500, after)) == [
        [math.inf] * 2,
        [60, 100],
        [55, 95],
        [1, 1],
    ]


def test_a_class_that_first_appears_with_results_is_timed_from_the_previous_call():
    assert forecasts((0, []), (20, [report("a", 10)])) == [[], [60]]


def test_tasks_that_run_side_by_side_go_at_their_own_pace():
    moments = [(10 * step, [report("a", 10 * step), report("b", 5 * step)]) for step in range(3)]
    assert forecasts(*moments)[-1] == [20, 60]


def test_minutes_cap_a_forecast_and_an_endless_task_or_an_idle_class_has_none():
    def tasks(measured):
        idle = report("c", id=task("c", GPU))
        return [report("a", measured, seconds_left=7), report("b", most_trials=None), idle]

    assert forecasts((0, tasks(0)), (20, tasks(10)))[-1] == [7, math.inf, math.inf]


@pytest.fixture
def terminal(monkeypatch):
    """Returns a function that makes stdout and stderr look like a terminal of 80 by 12 characters."""

    def switch_to_terminal():
        for name, value in {"COLUMNS": "80", "LINES": "12", "TERM": "xterm"}.items():
            monkeypatch.setenv(name, value)
        for stream in (sys.stdout, sys.stderr):
            monkeypatch.setattr(stream, "isatty", lambda: True)

    return switch_to_terminal


@pytest.fixture
def play(monkeypatch, capsys):
    def play(*frames):
        """Shows frames twenty seconds apart, and returns what the last one printed."""
        clock = SimpleNamespace(monotonic=lambda: 100.0)
        monkeypatch.setattr("farm.cli.progress.time", clock)
        with progress_display(on_start=lambda: None) as display:
            for number, tasks in enumerate(frames):
                capsys.readouterr()
                clock.monotonic = lambda now=100.0 + 20 * number: now
                display(lambda tasks=tasks: Progress(tasks, [ClassReport(CPU, 4, 3)], 0, []))
            return capsys.readouterr().err

    return play


def test_a_pipe_gets_plain_lines_of_what_has_changed(play):
    old = report("old", 40, stage="done")
    assert play([old, report("a\x1b"), report("b")], [old, report("a\x1b", 10), report("b")]).splitlines() == [
        rf"a\x1b on {CPU}: 10/40 trials, 50.0 µs, ~2.00x, 1:00 left",
        f"[0:20] 1 of 3 tasks ended, 50 trials; about 2:20 left; {CPU}: 3 of 4 slots busy",
    ]


def test_a_terminal_gets_a_line_for_each_task_that_fits_and_those_under_way_first(play, terminal):
    terminal()
    name, waiting = "[bold]dense " + "size=1 " * 20, [report(f"w{number}", reused=40) for number in range(20)]
    screen = play([*waiting, report(name)], [*waiting, report(name, 10)])
    lines = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]|\r", "", screen).splitlines()
    assert len(lines) <= 12 and max(map(len, lines)) <= 80
    assert lines[0] == f"{CPU}: 3 of 4 slots busy" and lines[-2] == "and 15 more"
    assert re.fullmatch(r"\[bold\]dense .*… +10/40 +50.0 +100.0 +~2.00x +1:00 left *", lines[3])


@pytest.mark.parametrize("is_narrow", [False, True])
def test_the_results_break_no_word_and_a_pipe_has_the_class_on_every_row(capsys, terminal, is_narrow):
    if is_narrow:
        terminal()
    done = {"stage": "done", "gain": Gain(50.0, 2.0, 1.0, "torch", False)}
    tasks = [report("layer_norm float16+bias m=128", 8, id=task("a", each), **done) for each in (CPU, GPU)]
    print_summary(Summary(tasks, 3, []), None, None, stderr=False)
    out = capsys.readouterr().out
    rows = [line for line in out.splitlines() if tasks[0].label in line and " 2.00x" in line]
    assert CPU in out and GPU in out and "farm pull-database --out winners" in out
    assert [GPU in row for row in rows] == [False, not is_narrow]


def test_the_results_lead_with_whole_models_and_end_with_their_total(capsys):
    def done(name, role, microseconds, speedup, tuning, is_busy=False, **fields):
        gain = Gain(microseconds, speedup, tuning, "eager", is_busy)
        return report(name, 8, stage="done", role=role, gain=gain, search="unfinished", **fields)

    parts = [done("net/add", "part", 2.0, 9.0, 1.0, True), done("net/dense", "part", 1.0, 1.0, 1.5, weight=20)]
    print_summary(Summary([*parts, done("net", "model", 30.0, 1.3, 1.04)], 3, []), None, None, stderr=False)
    lines = capsys.readouterr().out.splitlines()
    assert [[words[0], *words[5:]] for words in map(str.split, lines[2:5])] == [
        ["net", "1.30x", "1.04x", "unfinished"],
        ["net/dense", "none", "1.50x", "unfinished"],
        ["net/add", "9.00x", "none", "unfinished", "busy"],
    ]
    assert lines[6] == f"On {CPU}, 1 whole model: 1.30x as fast as eager. Untuned, farm gives 1.25x; tuning adds 1.04x."


@pytest.mark.parametrize(
    ("uri", "first"),
    [
        (None, "farm ui, then "),
        ("sqlite:///a b.db", "farm ui --tracking-uri 'sqlite:///a b.db', then "),
        ("http://x", ""),
    ],
)
def test_the_summary_says_how_to_serve_the_store_that_holds_the_run(uri, first, capsys):
    print_summary(Summary([], 1.0, [], link="LINK"), None, uri, stderr=False)
    assert capsys.readouterr().out == f"Results: {first}LINK\n"
