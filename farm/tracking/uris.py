"""Checks tracking URIs, and says where farm's runs, files and pages are in MLflow. It does not import MLflow."""

import os
from importlib.metadata import entry_points
from pathlib import Path
from urllib.parse import urlsplit

from farm.database.connection import Database, is_mlflow_store
from farm.database.urls import parse_url, sqlite_file, sqlite_url
from farm.errors import InputError
from farm.home import farm_home
from farm.passwords import redact, redact_url
from farm.verbosity import is_verbose

RUN_TAG, TASK_TAG, RECORDS_TAG = "farm.run", "farm.task", "farm.has_records"
RECORDS_FOLDER = "records"
NO_TRACKING = "none"  # in place of a URI, it leaves the records in the outbox
CLASSIC_VIEW_QUERY = "?workflowType=machine_learning"  # MLflow opens on its GenAI view unless a link says otherwise

_FAIL_FAST = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}
_QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_SQLITE = "sqlite:///"
_SERVER_SCHEMES = ("http", "https", "postgresql", "mysql", "mssql")
_PLUGIN_PACKAGES = {"arn": "sagemaker-mlflow", "azureml": "azureml-mlflow"}  # by the scheme that each adds to MLflow


def checked_uri(uri: str | None) -> str:
    """Returns the URI to give MLflow, by default that of the store in farm's home.

    Raises InputError if the URI could never work. A server that is merely down is no error.
    """
    uri = uri or sqlite_url(farm_home() / "mlflow.db")
    if uri == NO_TRACKING or is_managed(uri):
        return uri
    if package := _PLUGIN_PACKAGES.get(uri.partition(":")[0]):
        raise InputError(f"MLflow needs a plugin to reach {redact_url(uri)}: pip install {package}")
    if uri.startswith("sqlite:") or (":" not in uri and uri.endswith((".db", ".sqlite"))):
        database = Database(parse_url(uri))
        names = database.table_names()
        database.close()
        if names and not is_mlflow_store(names):
            raise InputError(f"the tracking URI {database.name} is a database, but not MLflow's")
        assert database.file
        return sqlite_url(database.file)
    try:
        parts = urlsplit(uri)
        _ = parts.port  # raises ValueError if the port is malformed
        scheme = parts.scheme.partition("+")[0]
        if scheme in _SERVER_SCHEMES and (parts.hostname or not is_http(uri)) and " " not in parts.netloc:
            return uri.rstrip("/")
    except ValueError:
        pass
    raise InputError(
        f"{redact_url(uri)} is not an MLflow tracking URI: write http://HOST:PORT for a server, or sqlite:///FILE"
    )


def is_http(uri: str) -> bool:
    return uri.lower().startswith(("http://", "https://"))


def is_managed(uri: str) -> bool:
    """Says whether the URI is Databricks' or an MLflow plugin's. Such a service has its own artifacts and pages."""
    scheme = uri.partition(":")[0]
    if scheme.partition("+")[0] in ("sqlite", *_SERVER_SCHEMES):
        return False
    return scheme == "databricks" or scheme in entry_points(group="mlflow.tracking_store").names


def experiment_name(uri: str) -> str:
    """Returns the name of farm's experiment. On Databricks it must be a path in the workspace."""
    if uri.partition(":")[0] == "databricks":
        return os.environ.get("MLFLOW_EXPERIMENT_NAME") or "/Shared/farm"
    return "farm"


def store_file(uri: str) -> Path | None:
    """Returns the file of a SQLite store, or None for any other URI."""
    return sqlite_file(parse_url(uri)) if uri.startswith(_SQLITE) else None


def artifact_folder(uri: str) -> Path:
    """Returns the folder for artifacts when no MLflow server stores them."""
    file = store_file(uri)
    return file.with_name(f"{file.stem}-artifacts") if file else farm_home() / "mlflow-artifacts"


def link_to(uri: str, experiment: str, run: str | None = None, local_ui: str = "http://127.0.0.1:5000") -> str:
    """Returns the URL of a run's page or the experiment's, without credentials.

    If `uri` is not that of an HTTP server, the link leads to `local_ui`.
    """
    parts = urlsplit(uri)
    base = parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl() if is_http(uri) else local_ui
    return f"{base}/{route_to(experiment, run)}{CLASSIC_VIEW_QUERY}"


def route_to(experiment: str, run: str | None = None) -> str:
    """Returns the part of a page's URL that follows the server's address."""
    return f"#/experiments/{experiment}/runs{f'/{run}' if run else ''}"


def cause_of(error: BaseException) -> str:
    """Returns an error's cause in one line, without passwords.

    MLflow wraps a refused connection in three other errors, each quoting the last, so an OSError at the root is
    reported alone.
    """
    root = error
    while inner := root.__cause__ or root.__context__:
        root = inner
    words = str(root if isinstance(root, OSError) else error).split()
    return redact(" ".join(words))[:300] or type(error).__name__


def mlflow_environment() -> dict[str, str]:
    """Returns the variables to set before MLflow is imported.

    They keep it quiet and make it fail fast. By default, its client would retry a dead server for four minutes.
    """
    defaults = _FAIL_FAST | {"MLFLOW_LOGGING_LEVEL": "INFO" if is_verbose() else "ERROR"}
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | _QUIET
