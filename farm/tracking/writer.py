"""Writes the outbox to MLflow."""

import json
import tempfile
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlflow.entities import Metric, Param, RunTag

from farm.canonical import Json, digest
from farm.database.outbox import Outbox, Run
from farm.database.store import Store
from farm.learning.codegen import picture, python_source
from farm.measure.gains import display_order
from farm.records.types import TaskId, task_id
from farm.tracking import contents
from farm.tracking.archive import write_archive
from farm.tracking.client import all_results, experiment_id, writing_client
from farm.tracking.notes import NOTE_TAG, campaign_note
from farm.tracking.texts import one_line
from farm.tracking.uris import RECORDS_FOLDER, RECORDS_TAG, RUN_TAG, TASK_TAG, link_to, route_to
from farm.tuners.registry import is_model

_CAN_DRAW = find_spec("matplotlib") is not None  # mlflow-skinny comes without it
_STATUS = {"finished": "FINISHED", "failed": "FAILED", "killed": "KILLED"}


class MlflowWriter:
    """Brings MLflow up to date with a store's outbox.

    Each of farm's runs becomes a parent run there, and a campaign gets a child run for each task. The writer keeps no
    state and each step may be repeated, so its process may be killed at any point.
    """

    def __init__(self, store: Store, uri: str) -> None:
        self._store, self._uri = store, uri
        self._outbox = Outbox(store)
        self._client = writing_client(uri)

    def publish_pending(self) -> None:
        """Publishes every pending run. One that fails holds up no other, and the first error is raised at the end."""
        experiment = experiment_id(self._client, self._uri)
        errors = []
        for run in self._outbox.pending_runs():
            try:
                self._publish(run, experiment)
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _publish(self, run: Run, experiment: str) -> None:
        parent, children = self._find_runs(run, experiment)
        if parent is None and run.status == "running" and run.link:
            return  # someone who shares the database is publishing it to another MLflow
        parent = self._prepare_parent(run, parent, experiment)
        for batch in self._outbox.batches(run):
            for_parent = {}
            for task, records in batch.records.items():
                if task is None or run.kind != "campaign":
                    for_parent[task] = records
                    continue
                if task not in children:
                    children[task] = self._create_child(run, parent, json.loads(records[0]))
                self._upload(children[task], {task: records})
                self._extend_curve(children[task], task)
            if for_parent:
                self._upload(parent, for_parent)
            if run.kind == "heuristic":
                self._attach_heuristic(parent, json.loads(for_parent[None][0]))
            self._outbox.mark_delivered(run, batch)
        if run.status != "running":
            self._complete(run, parent, children)
        self._outbox.mark_published(run)
        if children and _CAN_DRAW:
            import_module("farm.tracking.pictures")  # is slow, so do it before the user waits for the last round

    def _find_runs(self, run: Run, experiment: str) -> tuple[Any, dict[TaskId, Any]]:
        """Returns the run's parent run in MLflow, or None, and its child runs by task."""
        condition = f"tags.`{RUN_TAG}` = '{_run_tag(run)}'"
        found = list(all_results(self._client.search_runs, experiment_ids=[experiment], filter_string=condition))
        children = {TaskId(*each.data.tags[TASK_TAG].split()): each for each in found if TASK_TAG in each.data.tags}
        return next((each for each in found if TASK_TAG not in each.data.tags), None), children

    def _prepare_parent(self, run: Run, parent: Any, experiment: str) -> Any:
        """Returns the parent run, having created it, logged its params and stored its link as needed."""
        if parent is None:
            tags = {RUN_TAG: _run_tag(run), "farm.kind": run.kind}
            parent = self._client.create_run(experiment, _milliseconds(run.started), tags, one_line(run.name))
        if not parent.data.params:
            self._log(parent, params=contents.flattened(run.details))
        if (link := link_to(self._uri, experiment, parent.info.run_id)) != run.link:
            self._outbox.set_link(run, link)
        return parent

    def _create_child(self, run: Run, parent: Any, record: Any) -> Any:
        workload = self._store.workloads([record["workload"]]).get(record["workload"])
        tags = {
            "mlflow.parentRunId": parent.info.run_id,
            RUN_TAG: _run_tag(run),
            TASK_TAG: " ".join(task_id(record)),
            "farm.kind": "task",
            **contents.task_tags(record, workload),
        }
        name = contents.task_name(record, workload)
        return self._client.create_run(parent.info.experiment_id, _milliseconds(record["time"]), tags, name)

    def _upload(self, target: Any, by_task: dict[TaskId | None, list[str]]) -> None:
        """Attaches the records and their workloads to the run `target` as an archive.

        A run's first upload also tags it as having records, and gives a task's run its params.
        """
        workloads = self._store.workloads(task.workload for task in by_task if task)
        records = [record for group in by_task.values() for record in group]
        with tempfile.TemporaryDirectory(prefix="farm-records-") as scratch:
            # The file is named after its first record, so that a second attempt replaces a half-written file.
            file = Path(scratch, f"{digest(records[0])[:24]}.jsonl")
            write_archive(file, records, workloads.values())
            self._client.log_artifact(target.info.run_id, str(file), RECORDS_FOLDER)
        if RECORDS_TAG not in target.data.tags:
            params = {}
            if TASK_TAG in target.data.tags:
                first = json.loads(records[0])
                params = contents.task_params(first, workloads.get(first["workload"]))
            self._log(target, params=params, tags={RECORDS_TAG: "true"})
            target.data.tags[RECORDS_TAG] = "true"

    def _extend_curve(self, child: Any, task: TaskId) -> None:
        """Logs the points of the task's best-time curve that MLflow lacks, and the new number of trials."""
        trials = self._outbox.trials(task)
        logged = child.data.metrics.get("trials", 0)
        points = [
            Metric("best_microseconds", best, _milliseconds(trials[number - 1].time), number)
            for number, best in contents.best_so_far([(each.status, each.microseconds) for each in trials])
            if number > logged
        ]
        count = Metric("trials", len(trials), _milliseconds(None), len(trials))
        self._client.log_batch(child.info.run_id, [*points, count])
        child.data.metrics["trials"] = len(trials)

    def _complete(self, run: Run, parent: Any, children: dict[TaskId, Any]) -> None:
        """Logs the results of a run that has ended, and ends its child runs and its parent run."""
        status, ended = _STATUS.get(run.status, "FAILED"), _milliseconds(run.ended)
        pages = []
        noted = {TaskId(*each["task"]): each for each in run.summary.get("tasks", ())}
        for task, child in children.items():
            workload = self._store.workloads([task.workload]).get(task.workload)
            history, name = self._store.history(task), child.info.run_name
            page = contents.task_page(name, history, run, is_model(workload), noted.get(task, {}))
            self._log(child, metrics=page.metrics, tags=page.tags)
            self._attach(child, page.files)
            outcome = "FINISHED" if page.has_winner else "KILLED" if status == "KILLED" else "FAILED"
            self._client.set_terminated(child.info.run_id, outcome, _milliseconds(page.ended))
            pages.append(page.without_files())
        summary = contents.with_gains(run.summary, pages)
        self._log(parent, metrics=contents.campaign_metrics(summary))
        self._attach(parent, {"summary.json": summary} if summary else {})
        self._client.set_terminated(parent.info.run_id, status, ended)
        if pages or summary.get("findings"):
            pages.sort(key=lambda page: display_order(page.is_model, page.gain, page.weight))
            tasks = [(page.label, page.gain) for page in pages]
            route = route_to(parent.info.experiment_id, parent.info.run_id)
            note = campaign_note(tasks, summary.get("findings", ()), route, self._draw(parent, pages))
            self._log(parent, tags={NOTE_TAG: note})

    def _draw(self, parent: Any, pages: list[contents.TaskPage]) -> list[str]:
        """Attaches the campaign's pictures if matplotlib is installed, and returns their file names."""
        names = []
        for name, figure in import_module("farm.tracking.pictures").pictures(pages) if _CAN_DRAW else ():
            self._client.log_figure(parent.info.run_id, figure, name)
            names.append(name)
        return names

    def _attach_heuristic(self, target: Any, record: Json) -> None:
        self._client.log_text(target.info.run_id, picture(record), "tree.svg")
        self._client.log_text(target.info.run_id, python_source([record]), "heuristic.py")

    def _attach(self, target: Any, files: Json) -> None:
        """Attaches each of the values in `files` as a JSON file."""
        for name, value in files.items():
            self._client.log_text(target.info.run_id, json.dumps(value, indent=1), name)

    def _log(
        self, target: Any, *, metrics: Json | None = None, params: Json | None = None, tags: Json | None = None
    ) -> None:
        """Logs to the run `target`. Params that it already has are left out, since MLflow refuses to change one."""
        self._client.log_batch(
            target.info.run_id,
            [Metric(key, value, _milliseconds(None), 0) for key, value in (metrics or {}).items()],
            [Param(key, one_line(value)) for key, value in (params or {}).items() if key not in target.data.params],
            [RunTag(key, value) for key, value in (tags or {}).items()],
        )


def _run_tag(run: Run) -> str:
    return run.id or "none"


def _milliseconds(seconds: float | None) -> int:
    """Converts a time to MLflow's unit. None means now."""
    return int(1000 * (time.time() if seconds is None else seconds))
