import ctypes
import math
from pathlib import Path

import pytest
import torch
import tvm
import tvm_ffi
from tvm import relax

from farm.errors import InputError, MissError
from farm.hardware.classes import cuda_class, parse_class
from farm.hardware.cpu import cpu_class
from farm.results.executable.building import BuildOptions, build_model
from farm.runtime.folder import PulledSection, write_folder
from farm.tuners.model.loading import load_model, outputs_of
from tests.support import models

pytestmark = pytest.mark.usefixtures("inference")

MODELS = models.__file__


class Unusual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.offsets = torch.arange(3.0)  # neither a parameter nor a buffer

    def forward(self, unused, ids, x):
        return {"late": x[ids, 1:] + self.offsets, "early": x.T, "total": x.gather(1, ids[:, None] % 4).sum()}


def unusual():
    return Unusual(), (torch.zeros(2), torch.tensor([4, -1, 0]), torch.randn(5, 4))


def wide_convolution():
    return torch.nn.Conv2d(48, 48, 3, padding=1), (torch.randn(1, 48, 8, 8),)


def sorting():
    return type("Sorting", (torch.nn.Module,), {"forward": lambda self, x: x.sort()[0]})(), (torch.randn(4),)


@pytest.fixture
def build(tmp_path):
    def run(place, classes=(cpu_class(1),), out="model.so", **choices):  # noqa: B008
        folder = write_folder(tmp_path / "pulled", [PulledSection(x, "metaschedule", {}, []) for x in classes])
        return build_model(place, folder.path, tmp_path / out, BuildOptions(**choices))

    return run


def run(module, inputs, parameters=()):
    results = relax.VirtualMachine(module, tvm.cpu())["main"](
        *(tvm.runtime.tensor(x.numpy()) for x in inputs), *parameters
    )
    return [torch.from_numpy(x.numpy()) for x in ([results] if isinstance(results, tvm.runtime.Tensor) else results)]


@pytest.mark.parametrize(
    ("place", "choices"),
    [
        (f"{MODELS}:transformer", {"exec_mode": "compiled", "embeds_parameters": False, "relax_pipeline": "zero"}),
        (f"{__file__}:unusual", {"relax_pipeline": "target", "tir_pipeline": "s_tir"}),
        (f"{MODELS}:dense", {"system_lib": True, "shape": {"rows": 3}}),
    ],
)
def test_build_choices(build, place, choices):
    library, *beside = map(str, build(place, **choices).files)
    saved = tvm.runtime.load_param_dict_from_file(beside[0]) if beside else {}
    assert bool(saved) != choices.get("embeds_parameters", True)
    if choices.get("system_lib"):
        ctypes.CDLL(library)
    module = tvm.runtime.system_lib() if choices.get("system_lib") else tvm.runtime.load_module(library)
    model = load_model(Path(), place, choices.get("shape", {}), "cpu")
    results = run(module, model.inputs, [saved[str(n)] for n in range(len(saved))])
    torch.testing.assert_close(results, outputs_of(model, model.module))


def test_winograds_transforms_are_built(build):
    place = f"{__file__}:wide_convolution"
    built, model = build(place), load_model(Path(), place, {}, "cpu")
    assert "matmul" in built.misses
    results = run(tvm.runtime.load_module(str(built.files[0])), model.inputs)
    torch.testing.assert_close(results, outputs_of(model, model.module), rtol=1e-4, atol=1e-4)


def test_an_index_out_of_range_gives_nan(build):
    module = tvm.runtime.load_module(str(build(f"{__file__}:unusual").files[0]))
    late, *_ = run(module, (torch.zeros(2), torch.tensor([2**32, -6, 1]), torch.ones(5, 4)))
    assert late.isnan().all(1).tolist() == [True, True, False]


@pytest.mark.parametrize("other", [parse_class("cpu-sapphirerapids-avx512_vnni-16t"), cuda_class("H100", (9, 0))])
def test_it_builds_for_a_class_that_this_machine_lacks(build, other):
    built = build(f"{MODELS}:conv_net", [other], out="model.tar")
    assert built.hardware == other
    assert built.files[0].stat().st_size > 16 * 36 * 10 * 4
    assert "matmul" in built.misses


def as_torch(tensor):
    floats = (ctypes.c_float * math.prod(tensor.shape)).from_address(tensor.data_ptr())
    return torch.frombuffer(floats, dtype=torch.float32).view(*tensor.shape)


def test_a_library_takes_the_dense_layers(build):
    """TVM's wheel has no BLAS, so a function registered under its name stands in."""
    calls = []

    @tvm_ffi.register_global_func("tvm.contrib.cblas.matmul")
    def matmul(a, b, out, a_is_transposed, b_is_transposed):
        calls.append((a_is_transposed, b_is_transposed))
        a, b, out = map(as_torch, (a, b, out))
        torch.mm(a, b.T, out=out)

    try:
        module = tvm.runtime.load_module(str(build(f"{MODELS}:dense", library="cblas").files[0]))
        model = load_model(Path(), f"{MODELS}:dense", {}, "cpu")
        torch.testing.assert_close(run(module, model.inputs), outputs_of(model, model.module))
    finally:
        tvm_ffi.registry.remove_global_func("tvm.contrib.cblas.matmul")
    assert calls == [(False, True)]


@pytest.mark.parametrize(
    ("place", "choices", "error", "message"),
    [
        (f"{MODELS}:dense", {"library": "dnnl"}, InputError, "USE_DNNL.*lacks cblas, mkl, dnnl, cublas, cudnn"),
        (f"{MODELS}:dense", {"relax_pipeline": "fast"}, InputError, "--relax-pipeline takes"),
        (f"{MODELS}:dense", {"hardware": "cuda"}, InputError, "no class for cuda"),
        (f"{MODELS}:dense", {"shape": {"columns": 1}}, InputError, "columns"),
        (f"{MODELS}:dense", {"strict": True}, MissError, "matmul_relu"),
        (f"{MODELS}:Transformer", {}, InputError, "should return"),
        (f"{__file__}:sorting", {}, InputError, "cannot import aten.sort"),
    ],
)
def test_bad_input_writes_nothing(build, tmp_path, place, choices, error, message):
    with pytest.raises(error, match=message):
        build(place, **choices)
    assert [file.name for file in tmp_path.glob("[!.]*")] == ["pulled"]
