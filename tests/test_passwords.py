"""Tests that no password or token reaches a message, a record or a file's name."""

import shlex

import pytest

import farm
from farm.passwords import redact, redact_command, redact_url
from farm.worker.calls import _as_child_error
from tests.support.records import final
from tests.support.servers import free_port

SECRETS = {
    "postgresql://me:hunter2@db/farm": "postgresql://me:***@db/farm",
    "postgresql:/me:hunter2@db/farm": "postgresql:/me:***@db/farm",
    "postgresql://me:hun ter2@db/farm": "postgresql://me:***@db/farm",
    "postgresql://me:12/hun@ter2@db/farm": "postgresql://me:***@db/farm",
    "postgresql://me@corp:hunter2@db/farm": "postgresql://me@corp:***@db/farm",
    "postgresql://db/farm?sslpassword=hunter2&sslmode=require": "postgresql://db/farm?sslpassword=***&sslmode=require",
    "me:hunter2@db": "me:***@db",
    "https://hunter2@mlflow/": "https://***@mlflow/",
    "https://mlflow/?api_key=hunter2&X-Amz-Signature=hunter2": "https://mlflow/?api_key=***&X-Amz-Signature=***",
    "host=db password=hun&ter2 user=me": "host=db password=*** user=me",
    "host=db password = 'hun \\' ter2' user=me": "host=db password = *** user=me",
    "python app.py --hf-token hunter2 --fast": "python app.py --hf-token *** --fast",
}


@pytest.mark.parametrize("text", SECRETS)
def test_each_form_of_secret_is_masked(text):
    assert redact(f"cannot use {text} today") == f"cannot use {SECRETS[text]} today"
    assert redact_url(text) == SECRETS[text]


@pytest.mark.parametrize(
    "text",
    [
        "kernels.py:3:@triton.jit per_token=True key=1",
        "http://mlflow:5000 is down: mail admin@example.org",
        "postgresql://me@db:5432/farm?sslkey=client.pem",
        "write sqlite:///FILE or postgresql://USER@HOST/DATABASE",
    ],
)
def test_other_text_stays(text):
    assert redact(text) == text


COMMANDS = [
    "tune {}",
    "plan {}",
    "verify {}",
    "diff {} {}",
    "merge {}",
    "show {}",
    "show --database {}",
    "show --hardware {}",
    "ui --port {}",
    "ui --tracking-uri {}",
    "run --database {} -- true",
    "capture --out {} -- true",
    "pull-database --out {}",
    "pull-database --out winners --from {}",
    "export-autoheuristic --out {}",
    "learn --emit-python {}",
    "merge empty.jsonl --database {}",
    "{}",
]


@pytest.mark.parametrize(
    "address",
    ["postgres://me:hunter2 swordfish@127.0.0.1:{}/farm", "host=127.0.0.1 port={} password='hunter2 swordfish'"],
)
def test_no_command_shows_or_stores_a_password(command, tmp_path, monkeypatch, address):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.jsonl").touch()
    address = address.format(free_port())
    for line in COMMANDS:
        result = command(*(word.replace("{}", address) for word in line.split()))
        shown = result.out + result.err + " ".join(map(str, tmp_path.rglob("*")))
        assert result.status == 2 and "hunter2" not in shown and "swordfish" not in shown, line


@pytest.mark.parametrize("function", ["tune", "pull", "apply"])
def test_no_python_function_shows_a_password(function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(farm.InputError) as error:
        getattr(farm, function)("postgresql://me:hunter2@127.0.0.1/farm")
    assert "hunter2" not in repr(error.value) and not any(tmp_path.iterdir())


def test_no_record_holds_a_password(command, home_store, monkeypatch):
    url = "https://me:hunter2@127.0.0.1/"
    assert "hunter2" not in _as_child_error(OSError(f"cannot fetch {url}")).message
    monkeypatch.setattr("farm.cli.changes._publish", lambda *_: None)
    home_store.add([final({1: 5.0})])
    assert command("revoke", "--workload", "dense", "--reason", f"see {url}").status == 0
    assert [each["reason"] for each in home_store.records_of_kind("revocation")] == ["see https://me:***@127.0.0.1/"]


def test_a_command_keeps_its_words_but_for_the_secrets():
    command = (
        "env HF_TOKEN=a python app.py --api-key b --wandb_key=c --max-tokens 8 --no-auth --db postgresql://u:d@h/x"
    )
    masked = "env HF_TOKEN=*** python app.py --api-key *** --wandb_key=*** --max-tokens 8 --no-auth"
    assert shlex.split(redact_command(command.split())) == [*masked.split(), "--db", "postgresql://u:***@h/x"]
