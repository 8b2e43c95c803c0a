"""Reads the records back out of MLflow."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from farm.database.known import KnownRecords
from farm.database.merge import MergeItem, MergeProblem
from farm.database.queries import batched
from farm.errors import FarmError, InputError
from farm.passwords import redact_url
from farm.tracking.archive import read_archive
from farm.tracking.uris import (
    RECORDS_FOLDER,
    RECORDS_TAG,
    RUN_TAG,
    artifact_folder,
    cause_of,
    experiment_name,
    mlflow_environment,
    store_file,
)

_MAX_FAILURES = 5


def read_mlflow(uri: str, known: KnownRecords | None = None) -> Iterator[MergeItem]:
    """Yields the records and workloads of all of farm's runs, except the records that are `known`.

    Deleted runs count too, since only a revocation withdraws a record. If a download failed, it raises FarmError at the
    end, because what is missing may be a revocation.
    """
    with _connected(uri) as client:
        runs = list(_farm_runs(client))
    failures = []
    for run, has_records in runs:
        place = f"{redact_url(uri)}: run {run}: {RECORDS_FOLDER}"
        with tempfile.TemporaryDirectory(prefix="farm-records-") as scratch:
            try:
                files = _archives(client, uri, run, scratch)
            except Exception as error:
                failures.append(f"cannot fetch {place}: {cause_of(error)}")
                if len(failures) == _MAX_FAILURES:
                    break
                continue
            if has_records and not files:
                yield MergeProblem(
                    place, "the artifacts are not there; they may be on the disk of the host that wrote them"
                )
            for file in files:
                yield from read_archive(file, f"{place}/{file.name}", known)
    if failures:
        raise FarmError("\n".join(failures))


def find_experiment(uri: str) -> Any:
    """Returns farm's experiment, or None if it does not exist yet."""
    with _connected(uri) as client:
        return client.get_experiment_by_name(experiment_name(uri))


@contextmanager
def _connected(uri: str) -> Iterator[Any]:
    """Yields a client, and turns any error inside the block into InputError."""
    with _mlflow_settings():
        from mlflow import MlflowClient

        try:
            yield MlflowClient(uri)
        except Exception as error:
            raise InputError(f"cannot read MLflow at {redact_url(uri)}: {cause_of(error)}") from None


def _farm_runs(client: Any) -> Iterator[tuple[str, bool]]:
    """Yields the id of each run that farm wrote, in any experiment, and whether it is tagged as having records."""
    from mlflow.entities import ViewType

    from farm.tracking.client import all_results

    experiments = (each.experiment_id for each in all_results(client.search_experiments, view_type=ViewType.ALL))
    for batch in batched(experiments, 100):
        found = all_results(
            client.search_runs,
            experiment_ids=batch,
            filter_string=f"tags.`{RUN_TAG}` LIKE '%'",
            run_view_type=ViewType.ALL,
            order_by=["attributes.start_time ASC"],  # so that runs begun meanwhile shift no page
        )
        yield from ((run.info.run_id, RECORDS_TAG in run.data.tags) for run in found)


def _archives(client: Any, uri: str, run: str, scratch: str) -> list[Path]:
    """Returns a run's archives. Unless they lie beside a local store, they are downloaded to `scratch`."""
    # A store keeps absolute paths, which are wrong once it has been copied with its artifacts to another place.
    folder = artifact_folder(uri) / run / "artifacts" / RECORDS_FOLDER
    if not (store_file(uri) and folder.is_dir()):
        with _mlflow_settings():
            if not client.list_artifacts(run, RECORDS_FOLDER):
                return []
            folder = Path(client.download_artifacts(run, RECORDS_FOLDER, scratch))
    return sorted(folder.glob("*.jsonl"))


@contextmanager
def _mlflow_settings() -> Iterator[None]:
    """Applies `mlflow_environment` only inside the block, since the caller may use MLflow with settings of its own."""
    settings = mlflow_environment()
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
