import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
from pathlib import Path
from farm.tuners.sources import load_object
print(load_object(Path.cwd(), "models.py:NAME"), load_object(Path.cwd(), "kernels.py:NAME"))
"""


def test_transformers_imports_beside_a_file_called_kernels(tmp_path):
    (tmp_path / "kernels.py").write_text("NAME = 'mine'")
    (tmp_path / "models.py").write_text("import transformers.activations\nfrom kernels import NAME")
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "mine mine\n", done.stderr
