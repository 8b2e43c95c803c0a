"""A running campaign: live tables in a terminal, periodic lines anywhere else, and the results at its end."""

import math
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from farm.cli.forecast import Forecast
from farm.cli.layout import console, format_microseconds, format_speedup, print_table, printable, table
from farm.driver.progress import ClassReport, Progress, Summary, TaskReport
from farm.passwords import redact
from farm.records.types import TaskId

_LIVE_SECONDS, _PLAIN_SECONDS = 0.5, 15.0
_MOST_PLAIN_TASKS = 8
_LINES_PER_CLASS = 4  # a title, the headings, their rule, and how many tasks are left out
_NUMBERS = ["trials", "µs", "baseline", "speed-up"]

Left = dict[TaskId, float]


class _Display:
    def __init__(self, live: Live | None, on_start: Callable[[], None]) -> None:
        self._live, self._on_start = live, on_start
        self._started = time.monotonic()
        self._next = 0.0
        self._forecast = Forecast()
        self._told: dict[TaskId, tuple[int, bool]] = {}
        self._given_up: list[str] = []

    def __call__(self, describe: Callable[[], Progress]) -> None:
        if not self._next:
            self._on_start()
        if (now := time.monotonic()) < self._next:
            return
        progress, seconds = describe(), now - self._started
        self._next = now + (_LIVE_SECONDS if self._live else min(_PLAIN_SECONDS, max(2, seconds / 2)))
        self._tell_of_nodes(progress.given_up)
        left = self._forecast.seconds_left(progress.tasks, now)
        status = _status(progress, left, seconds)
        if self._live:
            tables = _class_tables(progress, left, self._live.console.height - 2)
            self._live.update(Group(*tables, Text(status)), refresh=True)
        else:
            lines = [*self._news(progress, left), "; ".join([status, *map(_busy, progress.classes)])]
            print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)

    def _tell_of_nodes(self, given_up: list[str]) -> None:
        """The summary says it too, but the campaign may first wait long for another node."""
        for note in given_up:
            if note not in self._given_up:
                _print_note(note)
        self._given_up = given_up

    def _news(self, progress: Progress, left: Left) -> list[str]:
        """Every task that has ended since the last time, and a few of those that have moved."""
        states = {task.id: (task.measured, task.has_ended) for task in progress.tasks}
        moved = [task for task in progress.tasks if states[task.id] != self._told.get(task.id, (0, False))]
        self._told = states
        running = [task for task in moved if not task.has_ended][:_MOST_PLAIN_TASKS]
        return [_line(task, left) for task in moved if task.has_ended] + [_line(task, left) for task in running]


@contextmanager
def progress_display(on_start: Callable[[], None], plain: bool = False) -> Iterator[_Display]:
    """`on_start` is called once the cluster is up."""
    out = console(stderr=True)
    is_live = sys.stderr.isatty() and not out.is_dumb_terminal and not plain
    live = Live(console=out, auto_refresh=False, transient=True) if is_live else None
    with live or nullcontext():
        if live:
            live.update(Text("Starting Ray"), refresh=True)
        yield _Display(live, on_start)


def print_summary(summary: Summary, database: str | None, tracking_uri: str | None, stderr: bool) -> None:
    from farm.tracking.uris import is_http  # with SQLAlchemy, which would delay the workers' start

    out = console(stderr)
    if summary.tasks:
        outcomes = ", ".join(f"{count} {outcome}" for outcome, count in summary.outcomes.items())
        rows = [
            [task.label, task.id.hardware, str(task.trials), *_times(task), "failed" if task.error else ""]
            for task in summary.tasks
        ]
        print_table(out, ["task", "hardware", *_NUMBERS, ""], rows, _NUMBERS, sections=["hardware"])
        out.print(
            f"{summary.measured} trials measured{f' ({outcomes})' if outcomes else ''} and {summary.reused} reused, "
            f"in {summary.seconds:.0f} s."
        )
    if summary.link:
        store = f" --tracking-uri {shlex.quote(redact(tracking_uri))}" if tracking_uri else ""
        server = "" if is_http(tracking_uri or "") else f"farm ui{store}, then "
        out.print(f"Results: {server}{summary.link}", soft_wrap=True)
    if any(task.stage == "done" for task in summary.tasks):
        source = f" --from {shlex.quote(redact(database))}" if database else ""
        out.print(f"Deploy:  farm pull-database --out winners{source}", soft_wrap=True)
    for line in summary.notes + [f"farm: {failure}" for failure in summary.failures]:
        _print_note(line)


def _print_note(note: str) -> None:
    print("\n  ".join(map(printable, note.splitlines())), file=sys.stderr)


def _class_tables(progress: Progress, left: Left, height: int) -> Iterator[RenderableType]:
    """Where the screen is too short, tasks under way come first and those that have ended last."""
    room = max(1, height // max(1, len(progress.classes)) - _LINES_PER_CLASS)
    for hardware in progress.classes:
        yield Text(_busy(hardware), style="bold")
        tasks = [task for task in progress.tasks if task.id.hardware == hardware.name]
        if len(tasks) > room:
            tasks.sort(key=lambda task: (task.has_ended, not task.measured))
        if rows := [[task.label, _trials(task), *_times(task), _state(task, left)] for task in tasks[:room]]:
            yield table(["task", *_NUMBERS, ""], rows, _NUMBERS, folds=False)
        if tasks[room:]:
            yield Text(f"and {len(tasks) - room} more")


def _line(task: TaskReport, left: Left) -> str:
    best, _, speedup = _times(task)
    parts = [f"{_trials(task)} trials", best != "-" and f"{best} µs", speedup != "-" and speedup, _state(task, left)]
    return f"{task.label} on {task.id.hardware}: {', '.join(part for part in parts if part)}"


def _trials(task: TaskReport) -> str:
    return f"{task.trials}/{task.most_trials}" if task.most_trials and not task.has_ended else str(task.trials)


def _times(task: TaskReport) -> list[str]:
    """Until its final, the two times are not from one heat, and their ratio is marked as rough."""
    best = task.microseconds if task.microseconds < math.inf and not task.error else None
    speedup = format_speedup(best, task.baseline_microseconds)
    rough = "~" if speedup != "-" and not task.has_ended else ""
    return [format_microseconds(best), format_microseconds(task.baseline_microseconds), rough + speedup]


def _state(task: TaskReport, left: Left) -> str:
    seconds = left.get(task.id, math.inf)
    return f"{_duration(seconds)} left" if seconds < math.inf else task.stage


def _busy(hardware: ClassReport) -> str:
    return f"{hardware.name}: {hardware.busy} of {hardware.slots} slots busy"


def _status(progress: Progress, left: Left, seconds: float) -> str:
    ended, longest = sum(task.has_ended for task in progress.tasks), max(left.values(), default=math.inf)
    parts = [f"{ended} of {len(progress.tasks)} tasks ended, {sum(task.trials for task in progress.tasks)} trials"]
    parts = parts if progress.tasks else []
    parts += [f"about {_duration(longest)} left"] if longest < math.inf else []
    parts += [f"discovering the tasks of {progress.discovering} shapes"] if progress.discovering else []
    parts += [f"no worker for {', '.join(progress.missing)} yet"] if progress.missing else []
    return f"[{_duration(seconds)}] {'; '.join(parts) or 'starting workers'}"


def _duration(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    return f"{minutes}:{rest:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
