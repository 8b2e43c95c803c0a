"""Writes the descriptions at the top of MLflow runs.

They are Markdown, so any text from a user or a compiler is indented as code, where it cannot act as markup.
"""

from collections.abc import Iterable, Sequence

from farm.canonical import Json
from farm.records.history import Winner
from farm.records.labels import describe_candidate
from farm.tracking.texts import one_line
from farm.tracking.uris import CLASSIC_VIEW_QUERY

NOTE_TAG = "mlflow.note.content"

_LONGEST_LINE, _LONGEST_BLOCK = 160, 3200  # MLflow takes 5,000 characters in all
_MAX_CAUSES = 8


def task_note(winner: Winner | None, failures: list[Json]) -> str:
    """Returns a task's description. Its failures come before the winner's schedule, which can run to pages."""
    parts = ["**No winner**"]
    if winner:
        baseline = winner.baseline_microseconds
        against = f", {baseline / winner.microseconds:.2f}x the baseline's speed" if baseline else ""
        parts = [f"**Winner: {winner.microseconds:,.2f} µs{against}**"]
    if failures:
        causes = (f"{group['count']:5} {group['outcome']}: {group['cause']}" for group in failures[:_MAX_CAUSES])
        parts += ["Failures, by cause:", _code_block(causes, "failures.json")]
    if winner:
        if failures:
            parts.append("The winner:")
        parts.append(_code_block(describe_candidate(winner.candidate).splitlines(), "winner.json"))
    return "\n\n".join(parts)


def campaign_note(tasks: Sequence[tuple[str, Json]], speedup: float | None, route: str, pictures: Sequence[str]) -> str:
    """Returns a campaign's description, which links to its pictures and lists its tasks.

    `tasks` holds each task's label and metrics, and `route` leads to the campaign's own run.
    """
    won = [(label, metrics) for label, metrics in tasks if "microseconds" in metrics]
    mean = f", at {speedup:.2f}x the baseline's speed (geometric mean)" if speedup else ""
    links = " · ".join(f"[{name.partition('.')[0]}]({route}/artifacts/{name}{CLASSIC_VIEW_QUERY})" for name in pictures)
    lines = [f"{'no winner':>23}  {label}" for label, metrics in tasks if "microseconds" not in metrics]
    for label, metrics in sorted(won, key=lambda each: -each[1]["microseconds"]):
        gain = f"{metrics['speedup']:.2f}x" if "speedup" in metrics else ""
        lines.append(f"{metrics['microseconds']:12,.1f} µs {gain:>7}  {label}")
    headline = f"**{len(won)} of {len(tasks)} measured tasks have a winner{mean}**"
    return "\n\n".join(filter(None, [headline, links, _code_block(lines, "the child runs")]))


def _code_block(lines: Iterable[str], rest: str) -> str:
    """Indents the lines as code. If they are too many, it cuts them short and refers the reader to `rest`."""
    block = ""
    for line in lines:
        if len(block) > _LONGEST_BLOCK:
            return f"{block}    ... (see {rest})"
        block += f"    {one_line(line, _LONGEST_LINE)}\n"
    return block.rstrip("\n")
