"""Tests that a hook which fails does not fail the program's import."""

import importlib
import sys
import warnings

import pytest

from farm.errors import FallbackWarning
from farm.runtime.imports import when_imported


@pytest.fixture
def library(tmp_path, monkeypatch):
    (tmp_path / "hooked_library.py").write_text("VALUE = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield "hooked_library"
    del sys.modules["hooked_library"]


def test_a_hook_that_fails_is_reported_and_the_others_run(library):
    seen = []
    when_imported(library, lambda module: module.moved)
    when_imported(library, lambda module: seen.append(module.VALUE))
    with pytest.warns(FallbackWarning, match="hooked_library.*AttributeError.*moved"):
        importlib.import_module(library)
    assert seen == [1]


def test_it_does_not_raise_where_warnings_are_errors(library, capsys):
    importlib.import_module(library)
    with warnings.catch_warnings(action="error"):
        when_imported(library, lambda module: module.moved)
    assert "moved" in capsys.readouterr().err


def test_a_hook_that_is_added_during_the_import_waits_for_its_end(library, tmp_path):
    adds_hook = "when_imported(__name__, lambda module: module.seen.append(module.VALUE))"
    (tmp_path / f"{library}.py").write_text(
        f"from {when_imported.__module__} import *\nseen = []\n{adds_hook}\nVALUE = 1"
    )
    when_imported(library, lambda _: None)
    assert importlib.import_module(library).seen == [1]
