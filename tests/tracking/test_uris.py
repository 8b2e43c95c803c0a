"""Tests the tracking URIs of managed services, none of which is contacted."""

import shutil

import pytest
from mlflow import MlflowClient

from farm.errors import InputError
from farm.tracking.client import experiment_id
from farm.tracking.uris import checked_uri

SAGEMAKER = "arn:aws:sagemaker:us-west-2:123456789012:mlflow-tracking-server/farm"
AZURE = "azureml://westus.example/mlflow/v1.0/subscriptions/s/workspaces/w"


@pytest.mark.parametrize(("uri", "package"), [(SAGEMAKER, "sagemaker-mlflow"), (AZURE, "azureml-mlflow")])
def test_a_plugins_uri_is_taken_once_the_plugin_is_installed(tmp_path, monkeypatch, uri, package):
    with pytest.raises(InputError, match=f"pip install {package}"):
        checked_uri(uri)
    (installed := tmp_path / "plugin-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(f"[mlflow.tracking_store]\n{uri.partition(':')[0]} = plugin:Store\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert checked_uri(uri) == uri


@pytest.mark.slow
def test_on_databricks_the_experiment_is_a_path_in_the_workspace(empty_mlflow_store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME", raising=False)
    client = MlflowClient(f"sqlite:///{shutil.copy(empty_mlflow_store, tmp_path)}")
    assert client.get_experiment(experiment_id(client, "databricks")).name == "/Shared/farm"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "/Users/me/farm")
    assert client.get_experiment(experiment_id(client, "databricks://profile")).name == "/Users/me/farm"
