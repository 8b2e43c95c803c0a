"""The descriptions at the top of runs. They are Markdown, so what users and compilers wrote is indented as code."""

from collections.abc import Iterable, Sequence

from farm.canonical import Json
from farm.records.history import Winner
from farm.records.labels import describe_candidate
from farm.tracking.texts import text
from farm.tracking.uris import MACHINE_LEARNING

NOTE_TAG = "mlflow.note.content"

_LONGEST_LINE, _LONGEST_BLOCK = 160, 3200  # MLflow takes 5,000 characters in all
_MOST_CAUSES = 8


def task_note(winner: Winner | None, failures: list[Json]) -> str:
    """Failures come before the winner's schedule, which runs to pages."""
    parts = ["**No winner**"]
    if winner:
        baseline = winner.baseline_microseconds
        against = f", {baseline / winner.microseconds:.2f}x the baseline's speed" if baseline else ""
        parts = [f"**Winner: {winner.microseconds:,.2f} µs{against}**"]
    if failures:
        causes = (f"{group['count']:5} {group['outcome']}: {group['cause']}" for group in failures[:_MOST_CAUSES])
        parts += ["Failures, by cause:", _code(causes, "failures.json")]
    if winner:
        parts += ["The winner:"] * bool(failures)
        parts += [_code(describe_candidate(winner.candidate).splitlines(), "winner.json")]
    return "\n\n".join(parts)


def campaign_note(tasks: Sequence[tuple[str, Json]], speedup: float | None, page: str, pictures: Sequence[str]) -> str:
    """`tasks` are labels with their metrics, and `page` is the route of the campaign's own run."""
    won = [(label, metrics) for label, metrics in tasks if "microseconds" in metrics]
    mean = f", at {speedup:.2f}x the baseline's speed (geometric mean)" if speedup else ""
    links = " · ".join(f"[{name.partition('.')[0]}]({page}/artifacts/{name}{MACHINE_LEARNING})" for name in pictures)
    lines = [f"{'no winner':>23}  {label}" for label, metrics in tasks if "microseconds" not in metrics]
    for label, metrics in sorted(won, key=lambda each: -each[1]["microseconds"]):
        gain = f"{metrics['speedup']:.2f}x" if "speedup" in metrics else ""
        lines.append(f"{metrics['microseconds']:12,.1f} µs {gain:>7}  {label}")
    headline = f"**{len(won)} of {len(tasks)} measured tasks have a winner{mean}**"
    return "\n\n".join(filter(None, [headline, links, _code(lines, "the child runs")]))


def _code(lines: Iterable[str], rest: str) -> str:
    block = ""
    for line in lines:
        if len(block) > _LONGEST_BLOCK:
            return f"{block}    ... (see {rest})"
        block += f"    {text(line, _LONGEST_LINE)}\n"
    return block.rstrip("\n")
