"""Tests `farm ui` with a real server, and with a real browser if Chromium is installed."""

import shutil
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import closing

import psutil
import pytest

from farm.database.store import open_store
from farm.tracking.writer import MlflowWriter
from tests.support import readme
from tests.support.clusters import free_port, wait_until
from tests.support.servers import answers, is_gone

pytestmark = pytest.mark.slow

CHROMIUM = shutil.which("chromium")


@pytest.fixture(scope="module")
def link(empty_mlflow_store, tmp_path_factory):
    """Yields the link that a running `farm ui` printed. Afterwards it checks that SIGTERM ends all its processes."""
    pytest.importorskip("flask", reason="mlflow-skinny has no server")
    folder = tmp_path_factory.mktemp("ui")
    uri = f"sqlite:///{shutil.copy(empty_mlflow_store, folder)}"
    with closing(open_store(str(folder / "farm.db"), create=True)) as store:
        store.end_run(store.start_run("<b>nightly</b>", {}), "finished", {"measured": 4321})
        MlflowWriter(store, uri).publish_pending()
    arguments = [sys.executable, "-m", *readme.command("farm ui"), "--tracking-uri", uri, "--port", str(free_port())]
    arguments += ["--host", "127.0.0.2"]  # which MLflow does not take for localhost
    with psutil.Popen(arguments, stdout=subprocess.PIPE, text=True) as ui:
        yield ui.stdout.readline().removeprefix("Campaigns: ").strip()
        children = ui.children(recursive=True)
        ui.terminate()
    wait_until(lambda: all(map(is_gone, children)))
    assert ui.returncode == 0


def test_the_link_is_printed_once_the_store_is_served(link):
    base, _, page = link.partition("/#")
    assert page == "/experiments/1/runs?workflowType=machine_learning&viewStateShareKey=farm-campaigns"
    assert answers(f"{base}/api/2.0/mlflow/experiments/get-by-name?experiment_name=farm")


def test_searches_work_from_the_servers_own_pages_and_no_others(link):
    base = link.partition("/#")[0]

    def search(host, origin):
        headers = {"Host": host, "Origin": f"http://{origin}", "Content-Type": "application/json"}
        request = urllib.request.Request(
            f"{base}/ajax-api/2.0/mlflow/runs/search", b'{"experiment_ids":["1"]}', headers
        )
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                return response.status
        except urllib.error.HTTPError as error:
            return error.code

    address = base.removeprefix("http://")
    name = address.replace("127.0.0.2", socket.gethostname().lower())
    assert search(address, address) == search(name, name) == 200
    assert search(address, "other.example") == search("other.example", address) == 403


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_a_browser_opens_on_the_campaigns_and_shows_names_as_text(link, tmp_path):
    offline = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.2"]
    browser = [CHROMIUM, "--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={tmp_path}", *offline]
    page = [*browser, "--window-size=2000,850", "--virtual-time-budget=20000", "--dump-dom", link]
    shown = subprocess.run(page, capture_output=True, text=True, timeout=240).stdout
    assert "&lt;b&gt;nightly&lt;/b&gt;" in shown
    assert ">4321<" in shown, "the saved view gives results their columns"


def test_with_no_store_none_is_made(command, own_home, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert command("ui").status == 2
    assert not own_home.exists()
