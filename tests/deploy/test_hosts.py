"""Tests a farm whose hosts share no network stack and no files."""

import hashlib
import json
import random
import sys

import pytest
import yaml

from farm.hardware.cpu import cpu_class
from tests.deploy.files import DEPLOY, kuberay_specs, read_yaml
from tests.deploy.hosts import why_not_permitted
from tests.deploy.stack import Stack, wait_for_line
from tests.support.clusters import wait_until
from tests.support.servers import POSTGRES_BIN

pytestmark = pytest.mark.slow

KERNELS = """
import hashlib, os, pathlib, socket
import neighbour

def look_around():
    here = pathlib.Path(__file__).parent
    return {
        "host": socket.gethostname(),
        "neighbour": neighbour.NAME,
        "tensor": hashlib.sha256((here / "tensors/x.bin").read_bytes()).hexdigest(),
        "homes": sorted(path.name for path in pathlib.Path("/tmp").glob("home-of-*")),
        "password": os.environ.get("PGPASSWORD"),
    }
"""


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    if why := why_not_permitted() or (not POSTGRES_BIN and "PostgreSQL is not installed"):
        pytest.skip(f"cannot make hosts: {why}")
    pytest.importorskip("flask", reason="mlflow-skinny has no server")
    stack = Stack(tmp_path_factory.mktemp("stack"))
    try:
        stack.start()
        yield stack
    finally:
        stack.network.close()


def write_project(host, name, tensor_bytes):
    """Writes a campaign and its files on a host, and returns what its code should see on the worker."""
    tensor = random.Random(0).randbytes(tensor_bytes // 2).hex()
    entry = {"toy": name, "function": "kernels.py:look_around", "data": "../captured/input.txt"}
    campaign = {"hardware": "interpreter", "files": ["tensors/*"], "workloads": [entry]}
    files = {
        "jobs/campaign.yaml": yaml.safe_dump(campaign),
        "jobs/kernels.py": KERNELS,
        "jobs/neighbour.py": f"NAME = {name!r}",
        "jobs/tensors/x.bin": tensor,
        "captured/input.txt": f"from {host.name}",
    }
    host.write({f"{name}/{path}": content for path, content in files.items()})
    digest = hashlib.sha256(tensor.encode()).hexdigest()
    return {"host": "worker", "neighbour": name, "tensor": digest, "homes": ["home-of-worker"], "password": None}


def assert_tuned_on(stack, name, node):
    records = stack.stored("records", name)
    assert sorted((each["kind"], each["node"]) for each in records) == [("final", node)] + [("trial", node)] * 8


def test_a_submitted_job_brings_its_files_and_runtime_environment_to_the_children(stack):
    expected = write_project(stack.laptop, "submitted", 1000)
    runtime = json.dumps({"env_vars": {"TOY_GREETING": "hello"}})
    submit = ["ray", "job", "submit", "--working-dir=submitted", f"--runtime-env-json={runtime}", "--"]
    output = stack.laptop.run(*submit, "farm", "tune", "jobs/campaign.yaml")

    assert_tuned_on(stack, "submitted", "worker")
    (workload,) = stack.stored("workloads", "submitted")
    assert workload["definition"] == {
        "function": expected,
        "data": "from laptop",
        "greeting": "hello",
        "home": "/tmp/home-of-worker",
    }
    assert "Results: http://mlflow:5000/" in output and "not up to date" not in output
    assert list(stack.mlflow.path("/srv/mlflow").rglob("records/*.jsonl"))


@pytest.fixture(scope="module")
def joined(stack):
    """Runs a campaign on the head and pulls it to the laptop, with passwords in all its URLs."""
    expected = write_project(stack.head, "joined", 40 << 20)  # more than one message
    database = f"postgresql://farm:{stack.secrets['FARM_PASSWORD']}@postgres/farm"
    servers = [f"--database={database}", f"--tracking-uri=http://me:{stack.secrets['MLFLOW_PASSWORD']}@mlflow:5000"]
    stack.head.run("farm", "tune", "joined/jobs/campaign.yaml", "--address=head:6379", *servers, PGPASSWORD="")
    reader = f"postgresql://farm_reader:{stack.secrets['FARM_READER_PASSWORD']}@postgres/farm"
    stack.laptop.run("farm", "pull-database", "--out=winners", f"--from={reader}", "--hardware=interpreter")
    return expected


def test_a_driver_that_joins_sends_code_and_attachments(stack, joined):
    assert_tuned_on(stack, "joined", "worker")
    (workload,) = stack.stored("workloads", "joined")
    assert (workload["definition"]["function"], workload["definition"]["data"]) == (joined, "from head")
    assert not list(stack.worker.path("/tmp").glob("farm-worker-*"))


def test_the_reader_can_pull_and_can_change_nothing(stack, joined):
    assert '"joined"' in stack.laptop.path("winners/interpreter/toy/winners.json").read_text()
    for statement in ("DELETE FROM records", "CREATE TABLE mine ()", "CREATE TEMPORARY TABLE mine ()"):
        assert "permission denied" in stack.query(statement, status=1)


def test_no_password_reaches_a_log_mlflow_the_database_or_a_manifest(stack, joined):
    patterns = [f"-e{stack.secrets[name]}" for name in ("FARM_PASSWORD", "FARM_READER_PASSWORD", "MLFLOW_PASSWORD")]
    assert "CREATE TABLE public.params" in stack.postgres.run("pg_dumpall", "-h", "/tmp", "-U", "postgres")
    assert "farm:***@postgres" in stack.laptop.run("ray", "job", "list")
    for host in (stack.head, stack.worker, stack.laptop, stack.mlflow, stack.postgres):  # the output above is there too
        folders = [host.home, "/srv", *(["/tmp/ray"] if host.path("/tmp/ray").exists() else [])]
        host.run("grep", "--recursive", "--files-with-matches", "--devices=skip", *patterns, *folders, status=1)


def test_the_head_wants_its_token(stack):
    request = "import urllib.request; urllib.request.urlopen('http://head:8265/api/jobs/')"
    assert "HTTP Error 401" in stack.laptop.run(sys.executable, "-c", request, status=1)


@pytest.mark.skipif(cpu_class().features[0] not in ("avx2", "avx512"), reason="no resource stands for this CPU")
def test_waiting_is_demand_for_the_autoscaler_until_a_bare_machine_joins(stack):
    level = cpu_class().features[0]
    campaign = {"hardware": level, "threads": 1, "workloads": [{"toy": "awaited"}]}
    stack.head.write({"/srv/campaign/campaign.yaml": yaml.safe_dump(campaign)})
    driver = stack.head.start("sh", "-c", read_yaml("kuberay/job.yaml")["spec"]["entrypoint"], RAY_ADDRESS="head:6379")

    def is_demanded():
        return any(level in line and "pending placement groups" in line for line in ray_status(stack).splitlines())

    wait_for_line(driver, f"no worker for {level} yet")
    wait_until(is_demanded, 60)
    bare = stack.network.add_host("bare")
    bare.write({".ray/auth_token": stack.secrets["RAY_AUTH_TOKEN"]})
    bare.start(DEPLOY / "join.sh", "head:6379", "--num-cpus=1", FARM_VENV=sys.prefix, FARM_HARDWARE="cpu")
    assert driver.wait() == 0, driver.log.read_text()
    assert_tuned_on(stack, "awaited", "bare")
    assert f"/1.0 {level}" in ray_status(stack)


def test_kuberays_and_the_launchers_workers_join(stack):
    group = kuberay_specs()[0]["workerGroupSpecs"][0]
    parameters = " ".join(f"--{name}={value}" for name, value in group["rayStartParams"].items())
    launcher = read_yaml("ray-up.yaml")["worker_start_ray_commands"][-1]
    commands = {"pod": f"ray start --address=head:6379 {parameters}", "instance": launcher}
    variables = stack.token | {"RAY_HEAD_IP": stack.network.addresses["head"], "FARM_HARDWARE": "cuda"}
    nodes = [
        stack.network.add_host(name).start("bash", "-c", f"{command} --num-cpus=0", **variables)
        for name, command in commands.items()
    ]
    assert [node.wait() for node in nodes] == [0, 0], [node.log.read_text() for node in nodes]
    listing = json.loads(stack.laptop.run("ray", "list", "nodes", "--format=json"))
    resources = {node["node_ip"]: node["resources_total"] for node in listing if node["state"] == "ALIVE"}
    assert resources[stack.network.addresses["pod"]]["avx512"] == 1
    assert stack.network.addresses["instance"] in resources


def ray_status(stack):
    return stack.head.run("ray", "status", "--address=head:6379")
