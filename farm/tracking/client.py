"""Connects to MLflow, sets up farm's experiment there, and follows its paging."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from farm.database.urls import sqlite_url
from farm.tracking.uris import artifact_folder, experiment_name, is_http, is_managed, store_file
from farm.tracking.views import view_tags

_PAGE_SIZE = 1000


def all_results(search: Callable[..., Any], **arguments: Any) -> Iterator[Any]:
    """Yields the results of one of MLflow's search methods, across all its pages."""
    token = None
    while True:
        page = search(max_results=_PAGE_SIZE, page_token=token, **arguments)
        yield from page
        if not (token := page.token):
            return


def writing_client(uri: str) -> MlflowClient:
    """Returns a client, having first created the store if the URI names a SQLite file that does not exist."""
    if (file := store_file(uri)) and not file.exists():
        _create_store(file)
    return MlflowClient(uri)


def experiment_id(client: MlflowClient, uri: str) -> str:
    """Returns the id of farm's experiment, having created or restored it and added its saved views as needed."""
    experiment = client.get_experiment_by_name(experiment_name(uri))
    if experiment is None:
        served = is_http(uri) or is_managed(uri)
        location = None if served else artifact_folder(uri).as_uri()  # MLflow's default is the working directory
        return client.create_experiment(
            experiment_name(uri), location, {"mlflow.experimentKind": "custom_model_development"} | view_tags()
        )
    if experiment.lifecycle_stage != "active":  # the name of a deleted experiment cannot be used again
        client.restore_experiment(experiment.experiment_id)
    for key, view in view_tags().items():
        if key not in experiment.tags:
            with suppress(MlflowException):  # a server may let this user add runs but not edit the experiment
                client.set_experiment_tag(experiment.experiment_id, key, view)
    return experiment.experiment_id


def _create_store(file: Path) -> None:
    """Builds a store elsewhere and links it into place, since MLflow cannot open one whose set-up was interrupted."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="farm-mlflow-") as scratch:
        MlflowClient(sqlite_url(Path(scratch, "mlflow.db")))
        with tempfile.NamedTemporaryFile(dir=file.parent, prefix=f".{file.name}.") as draft:
            shutil.copy(Path(scratch, "mlflow.db"), draft.name)
            os.fsync(draft.fileno())
            with suppress(FileExistsError):
                os.link(draft.name, file)
