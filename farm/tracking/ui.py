"""Serves MLflow's web pages for a store that has no server."""

import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec

import psutil

from farm.errors import FarmError, InputError
from farm.passwords import redact, redact_url
from farm.tracking.reader import find_experiment
from farm.tracking.uris import NO_TRACKING, experiment_name, is_managed, link_to, mlflow_environment, store_file
from farm.tracking.views import CAMPAIGNS_VIEW, view_tag
from farm.verbosity import is_verbose

_UI_ONLY = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "PYTHONWARNINGS": "ignore",
}
_EVERY_ADDRESS = ("0.0.0.0", "::")


def campaigns_link(uri: str, host: str = "127.0.0.1", port: int = 5000) -> str:
    """Returns the URL of the list of campaigns. `host` and `port` apply to a store that has no server of its own."""
    if uri == NO_TRACKING:
        raise InputError(f"the tracking URI is {NO_TRACKING}: name a server or a store with --tracking-uri")
    if is_managed(uri):
        raise InputError(f"{redact_url(uri)} has pages of its own: open the experiment {experiment_name(uri)} there")
    if (file := store_file(uri)) and not file.exists():
        raise InputError(f"there is no MLflow store at {file}: `farm tune` makes one")
    if (experiment := find_experiment(uri)) is None:
        raise FarmError(f"no campaign has reached MLflow at {redact_url(uri)} yet")
    name = socket.gethostname() if host in _EVERY_ADDRESS else host
    link = link_to(uri, experiment.experiment_id, local_ui=f"http://{_authority(name, port)}")
    return f"{link}&viewStateShareKey={CAMPAIGNS_VIEW}" if view_tag(CAMPAIGNS_VIEW) in experiment.tags else link


def serve(uri: str, host: str, port: int, on_ready: Callable[[], object]) -> None:
    """Runs MLflow's server until interrupted, and calls `on_ready` once it listens. Raises FarmError if it ends."""
    if not find_spec("flask"):
        raise InputError("the UI needs the whole of MLflow, not mlflow-skinny: pip install mlflow")
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port} ({error.strerror}): choose another --port") from None
    command = [sys.executable, "-m", "mlflow", "server", "--host", host, "--port", str(port), "--workers", "1"]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        output = None if is_verbose() else log
        server = psutil.Popen(
            [*command, "--no-serve-artifacts", "--uvicorn-opts", "--log-level error"],
            env=os.environ | mlflow_environment() | _UI_ONLY | _allowed(host, port) | {"MLFLOW_BACKEND_STORE_URI": uri},
            stdout=output,
            stderr=output,
        )
        try:
            while server.poll() is None and not _listening(host, port):
                time.sleep(0.2)
            if server.poll() is None:
                on_ready()
            status = server.wait()
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [*server.children(recursive=True), server]:
                    process.kill()
        log.seek(0)
        raise FarmError(f"MLflow's server ended with status {status}\n{redact(log.read())[-2000:]}".rstrip())


def _allowed(host: str, port: int) -> dict[str, str]:
    """Returns the variables that let a browser use the pages under any name of the address that is served.

    MLflow refuses host names that it was not told of, and searches from any page but localhost's.
    """
    if host in ("127.0.0.1", "::1", "localhost"):
        return {}
    from mlflow.server.security_utils import get_default_allowed_hosts

    names = {host, socket.gethostname(), socket.getfqdn()}
    if host in _EVERY_ADDRESS:
        addresses = (each for interface in psutil.net_if_addrs().values() for each in interface)
        names |= {each.address for each in addresses if each.family in (socket.AF_INET, socket.AF_INET6)}
    own = sorted({_authority(name, port) for name in names})
    values = {
        "MLFLOW_SERVER_ALLOWED_HOSTS": own + get_default_allowed_hosts(),
        "MLFLOW_SERVER_CORS_ALLOWED_ORIGINS": [f"http://{authority}" for authority in own],
    }
    return {name: ",".join(filter(None, [os.environ.get(name), *ours])) for name, ours in values.items()}


def _authority(host: str, port: int) -> str:
    """Returns a host and port as a browser writes them."""
    return (f"[{host}]" if ":" in host else host).lower() + ("" if port == 80 else f":{port}")


def _listening(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True
    return False
