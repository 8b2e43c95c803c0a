"""Writes the descriptions at the top of MLflow runs.

They are Markdown, so any text from a user or a compiler is indented as code, where it cannot act as markup.
"""

import re
from collections.abc import Iterable, Sequence

from farm.canonical import Json
from farm.measure.gains import Gain, describe_ratio
from farm.records.history import Winner
from farm.records.labels import describe_candidate
from farm.tracking.texts import one_line
from farm.tracking.uris import CLASSIC_VIEW_QUERY

NOTE_TAG = "mlflow.note.content"

_LONGEST_LINE, _LONGEST_BLOCK, _LONGEST_FINDINGS = 160, 2600, 1400  # MLflow takes 5,000 characters in all
_MAX_CAUSES = 8
_SEARCH_ENDS = {
    "exhausted": "Its tuner had nothing more to try.",
    "converged": "Its search converged.",
    "unfinished": "Its search had not converged.",
    "unsearched": "Its budget was too small for a search.",
}


def task_note(winner: Winner | None, gain: Gain | None, search: str | None, failures: list[Json]) -> str:
    """Returns a task's description. Its failures come before the winner's schedule, which can run to pages."""
    parts = ["**No winner**"]
    if gain:
        against = f", {gain.speedup:.2f}x the baseline's speed" if gain.speedup else ""
        against = ", which is the baseline's time within the noise" if gain.speedup == 1 else against
        facts = [
            gain.tuning and f"Tuning gave {'nothing measurable' if gain.tuning == 1 else f'{gain.tuning:.2f}x'}.",
            _SEARCH_ENDS.get(search or ""),
            gain.is_busy and "Something else was using the device during its final.",
        ]
        parts = [" ".join([f"**Winner: {gain.microseconds:,.2f} µs{against}.**", *map(str, filter(None, facts))])]
    if failures:
        causes = (f"{group['count']:5} {group['outcome']}: {group['cause']}" for group in failures[:_MAX_CAUSES])
        parts += ["Failures, by cause:", _code_block(causes, "failures.json")]
    if winner:
        if failures:
            parts.append("The winner:")
        parts.append(_code_block(describe_candidate(winner.candidate).splitlines(), "winner.json"))
    return "\n\n".join(parts)


def campaign_note(
    tasks: Sequence[tuple[str, Gain | None]], findings: Sequence[str], route: str, pictures: Sequence[str]
) -> str:
    """Returns a campaign's description: its findings, links to its pictures, and its tasks in the order given.

    `tasks` holds each task's label and gain, and `route` leads to the campaign's own run.
    """
    links = " · ".join(f"[{name.partition('.')[0]}]({route}/artifacts/{name}{CLASSIC_VIEW_QUERY})" for name in pictures)
    lines = [f"{'µs':>12} {'speed-up':>8} {'tuning':>7}"] if tasks else []
    for label, gain in tasks:
        if gain is None:
            lines.append(f"{'no winner':>29}  {label}")
        else:
            ratios = f"{describe_ratio(gain.speedup):>8} {describe_ratio(gain.tuning):>7}"
            lines.append(f"{gain.microseconds:12,.1f} {ratios}  {'(busy device) ' * gain.is_busy}{label}")
    won = sum(gain is not None for _, gain in tasks)
    count = f"{won} of {len(tasks)} measured tasks have a winner." if tasks else ""
    return "\n\n".join(filter(None, [_paragraphs(findings), count, links, _code_block(lines, "the child runs")]))


def _paragraphs(sentences: Sequence[str]) -> str:
    """Returns the sentences with their markup escaped, as many as fit. A baseline's name may be a plug-in's."""
    text = ""
    for sentence in sentences:
        paragraph = re.sub(r"[\\*_\[\]<>&~|]", r"\\\g<0>", one_line(sentence, 400))
        if len(text) + len(paragraph) > _LONGEST_FINDINGS:
            return f"{text}... (see summary.json)"
        text += f"{paragraph}\n\n"
    return text.rstrip()


def _code_block(lines: Iterable[str], rest: str) -> str:
    """Indents the lines as code. If they are too many, it cuts them short and refers the reader to `rest`."""
    block = ""
    for line in lines:
        if len(block) > _LONGEST_BLOCK:
            return f"{block}    ... (see {rest})"
        block += f"    {one_line(line, _LONGEST_LINE)}\n"
    return block.rstrip("\n")
