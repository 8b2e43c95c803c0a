"""Where things are in MLflow. Nothing here imports it."""

import os
from pathlib import Path
from urllib.parse import urlsplit

from farm.database.connection import Database, is_mlflow_store
from farm.database.urls import parse_url
from farm.errors import InputError
from farm.home import farm_home
from farm.passwords import redact, shown
from farm.verbosity import is_verbose

EXPERIMENT = "farm"
RUN_TAG, TASK_TAG, RECORDS_TAG = "farm.run", "farm.task", "farm.has_records"
RECORDS_FOLDER = "records"
MACHINE_LEARNING = "?workflowType=machine_learning"  # MLflow opens on its GenAI view unless a link says otherwise

_IMPATIENT = {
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


def checked_uri(uri: str | None) -> str:
    """The URI to give MLflow. Raises InputError if it could never work; a server that is down is no error."""
    uri = uri or f"{_SQLITE}{farm_home() / 'mlflow.db'}"
    if uri.partition(":")[0] == "databricks":
        return uri
    if uri.startswith("sqlite:") or (":" not in uri and uri.endswith((".db", ".sqlite"))):
        database = Database(parse_url(uri))
        names = database.table_names()
        database.close()
        if names and not is_mlflow_store(names):
            raise InputError(f"the tracking URI {database.name} is a database, but not MLflow's")
        return f"{_SQLITE}{database.file}"
    try:
        parts = urlsplit(uri)
        scheme, _ = parts.scheme.partition("+")[0], parts.port
        if scheme in _SERVER_SCHEMES and (parts.hostname or not is_http(uri)) and " " not in parts.netloc:
            return uri.rstrip("/")
    except ValueError:
        pass
    raise InputError(
        f"{shown(uri)} is not an MLflow tracking URI: write http://HOST:PORT for a server, or sqlite:///FILE"
    )


def is_http(uri: str) -> bool:
    return uri.lower().startswith(("http://", "https://"))


def store_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE)) if uri.startswith(_SQLITE) else None


def artifact_folder(uri: str) -> Path:
    """Where artifacts go when no server looks after them."""
    file = store_file(uri)
    return file.with_name(f"{file.stem}-artifacts") if file else farm_home() / "mlflow-artifacts"


def link_to(uri: str, experiment: str, run: str | None = None, local_ui: str = "http://127.0.0.1:5000") -> str:
    parts = urlsplit(uri)
    base = parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl() if is_http(uri) else local_ui
    return f"{base}/{route_to(experiment, run)}{MACHINE_LEARNING}"


def route_to(experiment: str, run: str | None = None) -> str:
    return f"#/experiments/{experiment}/runs{f'/{run}' if run else ''}"


def cause_of(error: BaseException) -> str:
    """In one line. MLflow wraps a refused connection in three other errors, each quoting the last."""
    root = error
    while inner := root.__cause__ or root.__context__:
        root = inner
    words = str(root if isinstance(root, OSError) else error).split()
    return redact(" ".join(words))[:300] or type(error).__name__


def mlflow_environment() -> dict[str, str]:
    """Variables to set before MLflow is imported. Left alone, its client would retry a dead server for four minutes."""
    defaults = _IMPATIENT | {"MLFLOW_LOGGING_LEVEL": "INFO" if is_verbose() else "ERROR"}
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | _QUIET
