"""Tests that `farm learn --emit-python` replaces only a module that it wrote."""

import runpy

import pytest

from farm.errors import InputError
from farm.learning import python_file


def test_the_module_is_replaced_until_it_is_edited(tmp_path):
    path = tmp_path / "configs.py"
    python_file.write(path, "x = 1\n")
    path.chmod(0o600)
    python_file.write(path, "x = 2\n")
    assert (runpy.run_path(path)["x"], path.stat().st_mode & 0o777) == (2, 0o600)
    for edited in (path.read_text().replace("x = 2", "x = 3"), path.read_text() + "y = 1\n"):
        path.write_text(edited)
        with pytest.raises(InputError, match="refusing to replace"):
            python_file.write(path, "x = 4\n")
        assert path.read_text() == edited


def test_learning_does_not_start_if_the_file_is_the_users(command, tmp_path):
    (tmp_path / "kernels.py").write_text("mine")
    result = command("learn", "--emit-python", tmp_path / "kernels.py")
    assert result.status == 2 and "refusing to replace" in result.err
