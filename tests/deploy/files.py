"""Reads the files under deploy/ as the tools that use them would."""

import re
import subprocess
from pathlib import Path

import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"


def read_yaml(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def make_secrets(file):
    """Runs make-secrets.sh, and returns the variables in the file that it writes."""
    subprocess.run([DEPLOY / "make-secrets.sh", file], check=True)
    return dict(line.split("=") for line in file.read_text().splitlines())


def compose_services(variables):
    """Returns the compose file's services, with `variables` substituted as Compose would."""

    def value(match):
        if match[0] == "$$":
            return "$"
        return variables.get(match[1], match[3]) if match[2] == "-" else variables[match[1]]

    text = re.sub(r"\$\$|\$\{(\w+):([-?])([^}]*)\}", value, (DEPLOY / "compose.yaml").read_text())
    return yaml.safe_load(text)["services"]


def dockerfile(instruction):
    """Returns the arguments of each use of an instruction in the Dockerfile."""
    lines = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    return [line.partition(" ")[2] for line in lines if line.startswith(f"{instruction} ")]


def image_environment():
    return dict(pair.split("=") for line in dockerfile("ENV") for pair in line.split())


def kuberay_specs():
    """Returns the cluster specs of the long-running cluster and of the job."""
    return [read_yaml("kuberay/cluster.yaml")["spec"], read_yaml("kuberay/job.yaml")["spec"]["rayClusterSpec"]]
