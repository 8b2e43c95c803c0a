"""Checks what can be known about deploy/ with no container engine, Kubernetes or cloud."""

import json
import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import jsonschema
import pytest
import yaml
from packaging.requirements import Requirement

from tests.deploy.files import (
    DEPLOY,
    compose_services,
    dockerfile,
    image_environment,
    kuberay_specs,
    make_secrets,
    read_yaml,
)


def run(*command, **variables):
    return subprocess.run(command, env={"PATH": os.environ["PATH"], **variables}, capture_output=True, text=True)


@pytest.fixture(scope="module")
def compose():
    """Returns the command that runs Docker Compose on our file."""
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]) and run(*command, "version", "--short").stdout[:2] not in ("", "1."):
            return [*command, "--file", DEPLOY / "compose.yaml", "--profile=gpu"]
    pytest.skip("Docker Compose 2 or later is not installed")


def test_compose_accepts_its_file_and_publishes_on_loopback(compose, tmp_path):
    secrets = make_secrets(tmp_path / ".env")
    result = run(*compose, "--env-file", tmp_path / ".env", "config", "--format=json")
    assert (result.returncode, result.stderr) == (0, "")
    services = json.loads(result.stdout)["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    for name, ours in compose_services(secrets).items():  # as the other tests read it
        assert services[name]["environment"] == ours["environment"]


def test_compose_has_no_default_for_any_secret(compose, tmp_path):
    secrets = make_secrets(tmp_path / ".env")
    for name in secrets:
        result = run(*compose, "--env-file", tmp_path / ".env", "config", **{name: ""})
        assert result.returncode and name in result.stderr


def test_secrets_are_random_private_and_never_replaced(tmp_path):
    first, second = make_secrets(tmp_path / "a"), make_secrets(tmp_path / "b")
    assert len({*first.values(), *second.values()}) == 2 * len(first)
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o600
    assert make_secrets(tmp_path / "a") == first


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_scripts_and_the_images_commands_pass_shellcheck(tmp_path):
    (tmp_path / "image.sh").write_text("\n".join(["#!/bin/sh", *dockerfile("RUN")]))
    result = run("shellcheck", tmp_path / "image.sh", *DEPLOY.glob("*.sh"))
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [([], "HOST:6379"), (["http://localhost:8265"], "HOST:6379"), (["localhost:6379"], "no token")],
)
def test_join_says_what_is_missing_before_it_installs_anything(tmp_path, arguments, cause):
    result = run(DEPLOY / "join.sh", *arguments, HOME=str(tmp_path))
    assert result.returncode == 2 and cause in result.stderr
    assert not list(tmp_path.iterdir())


def test_the_image_copies_what_the_package_is_built_from_and_keeps_the_token_on():
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]
    copied = {source for line in dockerfile("COPY") for source in line.split()[:-1]}
    admitted = {line[1:] for line in (DEPLOY / "Dockerfile.dockerignore").read_text().split() if line[0] == "!"}
    assert copied == admitted >= {"farm", "pyproject.toml", project["readme"]}
    assert all((DEPLOY.parent / source).exists() for source in copied)
    extras = next(line for line in dockerfile("RUN") if "pip install" in line).partition("[")[2].partition("]")[0]
    assert set(extras.split(",")) <= set(project["optional-dependencies"])
    assert image_environment()["RAY_AUTH_MODE"] == read_yaml("ray-up.yaml")["auth_mode"] == "token"


def test_mlflow_serves_its_pages_under_the_machines_address_and_name(tmp_path):
    from mlflow.server.security_utils import is_allowed_host_header, should_block_cors_request

    variables = make_secrets(tmp_path / ".env") | {"FARM_BIND": "192.0.2.7", "FARM_HOST": "farm.example"}
    environment = compose_services(variables)["mlflow"]["environment"]
    hosts, origins = (
        environment[f"MLFLOW_SERVER_{name}"].split(",") for name in ("ALLOWED_HOSTS", "CORS_ALLOWED_ORIGINS")
    )
    for address, is_ours in {"192.0.2.7:5000": True, "farm.example:5000": True, "other.example:5000": False}.items():
        assert is_allowed_host_header(hosts, address) == is_ours
        assert should_block_cors_request(f"http://{address}", "POST", origins) != is_ours


def test_cloud_workers_see_their_gpus_and_none_gets_rays_default_machine_image():
    from ray.autoscaler._private.util import prepare_config

    config = prepare_config(read_yaml("ray-up.yaml"))
    assert "--env NVIDIA_VISIBLE_DEVICES=all" in config["docker"]["worker_run_options"]
    assert all(each["node_config"]["ImageId"].startswith("ami-") for each in config["available_node_types"].values())


def test_kuberay_names_the_images_ray_and_keeps_the_token_on():
    version = (DEPLOY / "constraints.txt").read_text().partition("ray==")[2].strip()
    needs = map(Requirement, tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]["dependencies"])
    assert version in next(need.specifier for need in needs if need.name == "ray")
    of_the_cluster, of_the_job = kuberay_specs()
    assert of_the_cluster["workerGroupSpecs"] == of_the_job["workerGroupSpecs"]
    for spec in (of_the_cluster, of_the_job):
        assert (spec["rayVersion"], spec["authOptions"]) == (version, {"mode": "token"})


def without_unknown_fields(schema):
    """Makes a schema refuse unknown fields, since Kubernetes drops a misspelt one silently."""
    if not isinstance(schema, dict):
        return schema
    closed = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    return closed | {key: without_unknown_fields(value) for key, value in schema.items()}


@pytest.mark.skipif("KUBERAY_CRDS" not in os.environ, reason="KUBERAY_CRDS names no folder of KubeRay's definitions")
@pytest.mark.parametrize("name", ["cluster", "job"])
def test_manifests_fit_kuberays_definitions(name):
    text = Path(os.environ["KUBERAY_CRDS"], f"ray.io_ray{name}s.yaml").read_text()
    versions = yaml.load(text, yaml.CSafeLoader)["spec"]["versions"]
    schema = next(version["schema"]["openAPIV3Schema"] for version in versions if version["name"] == "v1")
    jsonschema.Draft4Validator(without_unknown_fields(schema)).validate(read_yaml(f"kuberay/{name}.yaml"))


def autoscaler_configs():
    """Returns the three cluster files as Ray's autoscaler reads them, which checks each against its schema."""
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
    from ray.autoscaler._private.util import prepare_config, validate_config

    launcher = prepare_config(read_yaml("ray-up.yaml"))
    validate_config(launcher)
    clusters = [{"metadata": {"name": "farm", "namespace": "default"}, "spec": spec} for spec in kuberay_specs()]
    return [launcher, *map(_derive_autoscaling_config_from_ray_cr, clusters)]


@pytest.mark.parametrize(
    ("selector", "threads", "group"),
    [("avx512", 0, "avx512"), ("avx512", 8, "avx512"), ("cpu", 0, "avx512"), ("cuda", 0, "gpu"), ("avx2", 0, None)],
)
def test_the_autoscaler_answers_a_waiting_campaign_with_the_right_group(selector, threads, group):
    from ray.autoscaler._private import resource_demand_scheduler as scheduler
    from ray.autoscaler._private.node_provider_availability_tracker import NodeAvailabilitySummary

    from farm.cluster.autoscaling import bundle_for

    def score(*arguments):
        return scheduler._default_utilization_scorer(*arguments, node_availability_summary=NodeAvailabilitySummary({}))

    for config in autoscaler_configs():
        types, head = config["available_node_types"], config["head_node_type"]
        added, _ = scheduler.get_nodes_for(types, {head: 1}, head, 8, [bundle_for(selector, threads)], score)
        assert added == ({group: 1} if group else {})
