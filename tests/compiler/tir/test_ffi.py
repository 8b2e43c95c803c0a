"""Checks farm under other releases of apache-tvm-ffi. `make test-newest` also serves kernels under the newest one."""

import subprocess
import sys
from importlib import metadata

import pytest

from farm.compiler.tir import ffi
from farm.errors import FarmError
from farm.hardware.cpu import cpu_class
from farm.results.verifying import verify
from farm.runtime.folder import PulledSection, write_folder
from farm.tuners.registry import tuners

COMPARISON = """
import tvm, tvm_ffi
from farm.compiler.tir import ffi
from farm.compiler.tir.workloads import to_definition, workload_key

def stored():
    x = tvm.te.placeholder((8, 8), "float16")
    func = tvm.te.create_prim_func([x, tvm.te.compute((8, 8), lambda i, j: x[j, i].astype("float32") * 2)])
    return workload_key(func), to_definition(func)

before = stored()
ffi.replace_key_hooks()
index = tvm_ffi.core._object_type_key_to_index("ir.PrimType")
assert isinstance(tvm_ffi.core._lookup_type_attr(index, "__any_hash__"), tvm_ffi.Function)
assert stored() == before
for key in (lambda n: tvm_ffi.StructuralKey([n]), lambda n: 2**70 + n, lambda n: tvm.ir.PrimType(f"int{n}")):
    assert tvm_ffi.Map({key(n): n for n in range(2, 40)})[key(7)] == 7
ffi.exercise()
"""


@pytest.mark.slow
def test_the_replaced_hooks_give_the_same_keys_and_json():
    done = subprocess.run([sys.executable, "-c", COMPARISON], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def unknown_release(tmp_path, monkeypatch):
    """Puts a release of the future first on the path, and returns the file of its code."""
    (tmp_path / "apache_tvm_ffi-0.9.0.dist-info").mkdir()
    (tmp_path / "apache_tvm_ffi-0.9.0.dist-info" / "METADATA").write_text("Name: apache-tvm-ffi\nVersion: 0.9.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert metadata.version("apache-tvm-ffi") == "0.9.0"
    ffi.ffi_problem.cache_clear()
    yield tmp_path / "tvm_ffi.py"
    ffi.ffi_problem.cache_clear()


@pytest.mark.slow
def test_an_unknown_release_that_works_is_accepted(unknown_release):
    assert ffi.ffi_problem() is None


@pytest.mark.parametrize(
    ("code", "cause"), [("import os; os.kill(os.getpid(), 9)", "it crashes"), ("import gone", "No module named 'gone'")]
)
def test_the_program_and_verify_name_a_release_that_does_not(unknown_release, tmp_path, code, cause):
    unknown_release.write_text(code)
    with pytest.raises(FarmError, match=f"apache-tvm-ffi 0.9.0: .*{cause}. Run pip install"):
        ffi.prepare_ffi.__wrapped__()
    toolchain = tuners()["metaschedule"].toolchain(cpu_class())
    write_folder(tmp_path / "winners", [PulledSection(cpu_class(), "metaschedule", toolchain, [])])
    (failure,) = [each for each in verify(tmp_path / "winners", offline=True) if each.status == "failed"]
    assert cause in failure.detail
