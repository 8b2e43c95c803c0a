"""A running campaign: a live table in a terminal, periodic lines anywhere else, and the results at its end."""

import math
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import typer
from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from farm.cli.tables import console, format_microseconds, printable, table
from farm.cluster.reports import Progress, Summary, TaskReport
from farm.database.urls import redact
from farm.tracking.uris import is_http

_LIVE_SECONDS, _PLAIN_SECONDS = 0.5, 15.0
_NUMBERS = ["trials", "µs", "baseline µs", "speed-up"]


class _Display:
    def __init__(self, live: Live | None, signals: Sequence[int]) -> None:
        self._live, self._signals = live, signals
        self._started = time.monotonic()
        self._next = 0.0
        self._ended: set[object] = set()

    def __call__(self, describe: Callable[[], Progress]) -> None:
        if not self._next:
            self.catch_signals()  # again, because Ray has set handlers of its own
        if (now := time.monotonic()) < self._next:
            return
        progress, seconds = describe(), now - self._started
        self._next = now + (_LIVE_SECONDS if self._live else min(_PLAIN_SECONDS, max(2, seconds / 2)))
        if self._live:
            unfinished_first = sorted(progress.tasks, key=lambda task: task.stage in ("done", "failed"))
            tasks = _tasks_table(unfinished_first[: max(3, self._live.console.height - 6)], is_running=True)
            return self._live.update(Group(tasks, Text(_status(progress, seconds))), refresh=True)
        for task in progress.tasks:
            if task.stage in ("done", "failed") and task.id not in self._ended:
                self._ended.add(task.id)
                result = f"{format_microseconds(task.microseconds)} µs" if task.stage == "done" else "no winner"
                print(printable(f"{task.label} on {task.id.hardware}: {result}"), file=sys.stderr)
        print(_status(progress, seconds), file=sys.stderr, flush=True)

    def catch_signals(self) -> None:
        for number in self._signals:
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:
                signal.signal(number, self._interrupt)

    def _interrupt(self, *_: object) -> None:
        for number in self._signals:
            signal.signal(number, signal.SIG_DFL)  # the next one kills; every other process follows on its own
        raise KeyboardInterrupt


@contextmanager
def progress_display(on_signals: Sequence[int]) -> Iterator[_Display]:
    """Each of `on_signals` stops the campaign as Ctrl-C does."""
    live = Live(console=console(stderr=True), auto_refresh=False, transient=True) if sys.stderr.isatty() else None
    display = _Display(live, on_signals)
    display.catch_signals()
    try:
        with live or nullcontext():
            yield display
    except KeyboardInterrupt:
        print("Stopped. What was measured is stored, and the same command resumes.", file=sys.stderr)
        raise typer.Exit(130) from None


def print_summary(summary: Summary, database: str | None, tracking_uri: str | None, stderr: bool) -> None:
    out = console(stderr)
    if summary.tasks:
        outcomes = ", ".join(f"{count} {outcome}" for outcome, count in summary.outcomes.items())
        out.print(_tasks_table(summary.tasks, is_running=False))
        out.print(
            f"{summary.measured} trials measured{f' ({outcomes})' if outcomes else ''} and {summary.reused} reused, "
            f"in {summary.seconds:.0f} s."
        )
    if summary.link:
        server = "" if is_http(tracking_uri or "") else "farm ui, then "
        out.print(f"Results: {server}{summary.link}", soft_wrap=True)
    if any(task.stage == "done" for task in summary.tasks):
        source = f" --from {shlex.quote(redact(database))}" if database else ""
        out.print(f"Deploy:  farm pull-database --out winners{source}", soft_wrap=True)
    for line in summary.notes + [f"farm: {failure}" for failure in summary.failures]:
        print("\n  ".join(map(printable, line.splitlines())), file=sys.stderr)


def _tasks_table(tasks: Sequence[TaskReport], is_running: bool) -> Table:
    rows = [
        [
            task.label,
            task.id.hardware,
            f"{task.trials}/{task.most_trials}" if is_running and task.most_trials else str(task.trials),
            format_microseconds(task.microseconds if task.microseconds < math.inf and not task.error else None),
            format_microseconds(task.baseline_microseconds),
            f"{task.baseline_microseconds / task.microseconds:.2f}x" if task.baseline_microseconds else "-",
            _state(task) if is_running or task.error else "",
        ]
        for task in tasks
    ]
    return table(["task", "hardware", *_NUMBERS, ""], rows, _NUMBERS)


def _state(task: TaskReport) -> str:
    if task.stage == "searching" and task.seconds_left < math.inf:
        return f"{_duration(task.seconds_left)} left"
    return task.stage


def _status(progress: Progress, seconds: float) -> str:
    ended = sum(task.stage in ("done", "failed") for task in progress.tasks)
    parts = [f"{ended} of {len(progress.tasks)} tasks ended, {sum(task.trials for task in progress.tasks)} trials"]
    parts = parts if progress.tasks else []
    parts += [f"discovering the tasks of {progress.discovering} shapes"] if progress.discovering else []
    parts += [f"{each.name}: {each.busy} of {each.slots} slots busy" for each in progress.classes]
    parts += [f"no worker for {', '.join(progress.missing)} yet"] if progress.missing else []
    return f"[{_duration(seconds)}] {'; '.join(parts) or 'starting workers'}"


def _duration(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    return f"{minutes}:{rest:02}"
