"""Defines `farm learn` and `farm export-autoheuristic`, the commands for shapes that nobody tuned."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from farm.canonical import Json
from farm.cli.options import AsJson, Database, Hardware, TrackingUri, Workloads, selection
from farm.errors import FarmError

if TYPE_CHECKING:
    from farm.learning.training import TrainingResult


def learn(
    workload: Workloads = None,
    hardware: Hardware = None,
    emit_python: Annotated[
        Path | None, typer.Option(metavar="FILE.py", help="Also write the models as functions that need no import.")
    ] = None,
    max_leaves: Annotated[int, typer.Option(min=2, help="The size of a tree, at most.")] = 32,
    max_slowdown: Annotated[
        float, typer.Option(min=1, max=1000, help="A model is unsure where it expects to be slower than this.")
    ] = 1.25,
    database: Database = None,
    tracking_uri: TrackingUri = None,
    as_json: AsJson = False,
) -> None:
    """Train heuristics for shapes that nobody tuned. The next pull takes those that beat every fixed config."""
    from farm.cli.layout import printable
    from farm.database.store import open_store
    from farm.learning import python_file, training
    from farm.learning.codegen import python_source
    from farm.tracking.publisher import Publisher

    if emit_python:
        python_file.require_replaceable(emit_python)
    store, wanted = open_store(database), selection(workload, None, hardware)
    results = []
    with Publisher(store, tracking_uri, background=False) as publisher:
        for result in training.learn(store, wanted, max_leaves=max_leaves, max_slowdown=max_slowdown):
            results.append(result)
            print(printable(_describe(result)), file=sys.stderr if as_json else sys.stdout, flush=True)
    for note in filter(None, [publisher.problem, *(each.run and publisher.link(each.run) for each in results)]):
        print(f"farm: {note}", file=sys.stderr)
    if as_json:
        print(json.dumps([_json_row(result) for result in results]))
    if not results:
        nothing = _no_trials(store.name, is_filtered=bool(workload or hardware))
        raise FarmError(f"{nothing}. Collect {training.MIN_SHAPES} or more shapes of one, with `sample` in a campaign")
    if not any(result.record for result in results):
        raise FarmError("there is too little data to learn from")
    if emit_python:
        if not (published := [result.record for result in results if result.record and not result.problem]):
            raise FarmError(f"no model is published, so {emit_python} was not written")
        python_file.write(emit_python, python_source(published))


def export_autoheuristic(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets CLASS/NAME.txt for each kernel or operator.")],
    workload: Workloads = None,
    hardware: Hardware = None,
    database: Database = None,
) -> None:
    """Write trials as the logs of PyTorch's AutoHeuristic."""
    from farm.database.store import open_store
    from farm.learning.autoheuristic_export import export_logs
    from farm.learning.datasets import training_sets

    store = open_store(database)
    written = export_logs(training_sets(store, selection(workload, None, hardware)), out)
    if not written:
        raise FarmError(_no_trials(store.name, is_filtered=bool(workload or hardware)))
    print(*written, sep="\n")


def _no_trials(database: str, *, is_filtered: bool) -> str:
    matching = " that match" if is_filtered else ""
    return f"{database} holds no trials of a Triton kernel or an Inductor operator{matching}"


def _describe(result: "TrainingResult") -> str:
    subject = f"{result.training_set.subject.name} on {result.training_set.hardware}"
    if not result.record:
        return f"{subject}: {result.problem}"
    figures = (
        "regret {regret:.3f} (top 5 {regret_top_5:.3f}, worst {worst:.3f}; best fixed config {fixed_regret:.3f}), "
        "coverage {coverage:.0%}, over {shapes} held-out shapes"
    ).format(**result.record["validation"])
    return f"{subject}: {figures}; " + (f"not published: {result.problem}" if result.problem else "published")


def _json_row(result: "TrainingResult") -> Json:
    training_set, record = result.training_set, result.record or {}
    return {
        "name": training_set.subject.name,
        "tuner": training_set.subject.tuner,
        "hardware": training_set.hardware,
        "toolchain": training_set.toolchain,
        "published": result.problem is None,
        "reason": result.problem,
        "record": record.get("id"),
        **record.get("validation", {}),
    }
