"""Tests how `farm.apply` and `farm run` switch a program and its subprocesses to a pulled folder."""

import os
import subprocess
import sys

import pytest

from farm.hardware.classes import INTERPRETER
from farm.runtime.folder import PulledSection, write_folder

REPORT = """
import sys
from farm.runtime.activation import active
print(active().folder.path.name, active().on_miss, getattr(sys, "users_own", None), end=" ")
print(sorted({"torch", "triton", "tvm", "numpy", "pydantic"} & set(sys.modules)))
"""


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "winners", []).path


def test_apply_reaches_subprocesses_and_keeps_their_sitecustomize(folder, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.users_own = True")
    program = f"""
import farm, subprocess, sys
farm.apply({folder.name!r}, on_miss="nearest")
exec({REPORT!r})
sys.stdout.flush()
subprocess.run([sys.executable, "-c", {REPORT!r}], cwd="/")
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True)
    assert output.splitlines() == ["winners nearest True []"] * 2


def test_run_passes_on_arguments_and_the_exit_status(farm, folder):
    program = f"{REPORT}\nprint(sys.argv[1:]); sys.exit(7)"
    result = farm("run", "--database", folder, "--", sys.executable, "-c", program, "--database", "x", status=7)
    assert result.stdout.splitlines() == ["winners stock None []", "['--database', 'x']"]


def test_bad_input_stops_before_the_program_starts(farm, folder):
    assert "not a pulled folder" in farm("run", "--database", "absent", "--", "touch", "ran", status=2).stderr
    assert "no such program" in farm("run", "--database", folder, "--", "app.py", status=2).stderr
    assert not (farm.folder / "ran").exists()


def test_inductor_is_left_alone_until_a_folder_has_winners_for_it(folder, tmp_path):
    tuned = write_folder(tmp_path / "tuned", [PulledSection(INTERPRETER, "inductor", {}, [])]).path
    program = f"""
import farm, sys, types
sys.modules["torch._inductor.compile_fx"] = types.ModuleType("spares the import of torch")
sys.modules["farm.runtime.inductor.serving"] = types.SimpleNamespace(install=lambda: print("installed"))
for folder in ({str(folder)!r}, {str(tuned)!r}, {str(tuned)!r}):
    farm.apply(folder)
    print("applied")
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == ["applied", "installed", "applied", "applied"]
