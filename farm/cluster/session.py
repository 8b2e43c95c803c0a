"""Joins a Ray cluster, or starts a private one that stays on this machine."""

import logging
import os
import secrets
import site
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

from farm.cluster.cleanup import cleanup_process
from farm.errors import FarmError, InputError
from farm.passwords import redact_url
from farm.verbosity import is_verbose

REAL_HOME = "FARM_REAL_HOME"  # the variable that keeps the user's HOME while Ray's processes have another


def cluster_address(address: str | None) -> str | None:
    """Returns the address of the cluster to join, or None to start a private one.

    That is the one named, or else the one that this process has already joined, or else the one in RAY_ADDRESS, which
    Ray sets for a submitted job.
    """
    if address is None and "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return "auto"
    if address and address.startswith("http"):
        raise InputError(f"{address} is a dashboard: use `ray job submit`, or give the head's address as HOST:6379")
    inherited = os.environ.get("RAY_ADDRESS", "")
    address = address or (None if inherited.startswith("http") else inherited)
    return None if address in ("", "local") else address


def quiet_environment(home: Path) -> dict[str, str]:
    """Returns variables under which Ray stays on loopback and reports nothing. `home` becomes its processes' HOME."""
    # Ray asks the clouds' metadata addresses where it is, unless it finds this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        REAL_HOME: os.environ.get(REAL_HOME) or str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_worker_niceness": "0",  # at Ray's 15, any other process would push a timing off its cores
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _token(),
    }


@contextmanager
def ray_session(address: str | None) -> Iterator[None]:
    """Connects to the cluster at `address` for the block. With None, starts a private one and ends it afterwards."""
    with _joined_cluster(address) if address else _private_cluster():
        yield


@contextmanager
def _joined_cluster(address: str) -> Iterator[None]:
    import ray

    if ray.is_initialized():
        yield
        return
    # Ray keeps each driver's command line, and lists it among the cluster's jobs.
    # That of `farm optimize` ends in the user's own command, in which any word may be a secret.
    words = sys.orig_argv[: sys.orig_argv.index("optimize") + 1] if "optimize" in sys.orig_argv else sys.orig_argv
    if (without_passwords := list(map(redact_url, words))) != sys.orig_argv:
        ray._raylet.setproctitle(" ".join(without_passwords))
    with _as_farm_error(f"cannot join the Ray cluster at {address}"):
        ray.init(address=address, **_logging_options())
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _private_cluster() -> Iterator[None]:
    # It is not under TMPDIR, since Ray's sockets live here, and a socket's path may have at most 107 bytes.
    folder = Path("/tmp", f"farm-ray-{secrets.token_hex(5)}")
    with cleanup_process(folder) as marks, ExitStack() as cleanup:
        folder.mkdir(mode=0o700)
        with _environment_with(quiet_environment(folder) | marks):
            import ray

            cleanup.callback(ray.shutdown)
            with _only_needed_services(), _as_farm_error("cannot start a private Ray cluster"):
                ray.init(
                    address="local",
                    num_cpus=len(os.sched_getaffinity(0)),
                    include_dashboard=False,
                    object_store_memory=256 << 20,
                    _node_ip_address="127.0.0.1",
                    _temp_dir=str(folder),
                    _system_config={"enable_metrics_collection": False, "enable_worker_prestart": False},
                    **_logging_options(),
                )
        yield


@contextmanager
def _only_needed_services() -> Iterator[None]:
    """Has `ray.init` start only the processes that a campaign needs, and choose a free port for its agent.

    It has no option for either. The autoscaler, the log monitor and the dashboard's server would take seconds to start.
    With the fixed port taken, a cluster that starts later could run no submitted job.
    """
    from ray._private import node, parameter

    options = {"dashboard_agent_listen_port": 0, "no_monitor": True, "include_log_monitor": is_verbose()}
    with (
        mock.patch.object(parameter, "RayParams", partial(parameter.RayParams, **options)),
        mock.patch.object(node.Node, "start_api_server", create=True),
    ):
        yield


@contextmanager
def _as_farm_error(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Ray has no one type for a start that fails or times out
        raise FarmError(f"{failure}: {error}") from None


def _logging_options() -> dict[str, int]:
    return {"logging_level": logging.INFO if is_verbose() else logging.ERROR, "log_to_driver": is_verbose()}


@contextmanager
def _environment_with(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@cache
def _token() -> str:
    """Returns one token for the life of the process, since Ray reads it only once."""
    return secrets.token_hex(32)


def require_cluster(address: str) -> None:
    """Raises InputError unless something listens at `address`. Ray would retry a mistyped one for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        socket.create_connection((parts.hostname, parts.port or 6379), timeout=10).close()
    except (OSError, ValueError) as error:
        raise InputError(f"no Ray cluster answers at {address}: {error}") from None
