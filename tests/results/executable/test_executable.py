import ctypes
import dataclasses
import itertools
import math
import tarfile
from pathlib import Path

import pytest
import torch
import tvm
import tvm_ffi
from torchao.quantization import Int8DynamicActivationInt8WeightConfig
from tvm import relax

from farm.cli.build import build as build_command
from farm.compiler.tir.toolchain import toolchain as kernel_toolchain
from farm.errors import FarmError, InputError, MissError
from farm.hardware.classes import cuda_class, parse_class
from farm.hardware.cpu import cpu_class
from farm.hardware.devices import device_class
from farm.results.executable.building import BuildOptions, build_model
from farm.runtime.folder import PulledSection, PulledWinner, write_folder
from farm.tuners.model.loading import load_model, outputs_of
from farm.tuners.model.tuner import TUNER as MODEL_TUNER
from farm.tuners.protocol import Request, Site
from tests.support import models
from tests.support.quantised import quantized

pytestmark = pytest.mark.usefixtures("inference")

MODELS = models.__file__
ABSENT_GPU = cuda_class("A100", (8, 0))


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


def test_an_executable_is_written_to_a_new_folder_and_loaded_in_silence(build, tmp_path, capfd):
    (file,) = build(f"{MODELS}:dense", out="new/folder/model.so").files
    tvm.runtime.load_module(str(file))
    assert capfd.readouterr().err == ""
    assert sorted(x.name for x in tmp_path.iterdir()) == ["new", "pulled"]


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


class Lookups(torch.nn.Module):
    def forward(self, x, ids):
        rows = torch.nn.functional.embedding(ids[0, ::2], x)
        return rows, x.long().index_select(1, ids[1]), x.gather(1, ids[2:3] + 1), x[:, ids[3]]


def lookups():
    return Lookups(), (torch.randn(5, 4), torch.zeros(4, 3, dtype=torch.int64))


@pytest.mark.parametrize(
    "choices", [{}, {"exec_mode": "compiled", "relax_pipeline": "target", "tir_pipeline": "s_tir"}]
)
def test_an_index_raises_exactly_where_it_does_in_pytorch(build, choices):
    module = tvm.runtime.load_module(str(build(f"{__file__}:lookups", **choices).files[0]))
    model, (x, zeros) = lookups()
    for row, column, value in itertools.product(range(4), (1, 2), (-5, -4, -2, -1, 2, 3, 4, 5, 2**32)):
        ids = zeros.clone()
        ids[row, column] = value
        try:
            expected = model(x, ids)
        except (IndexError, RuntimeError):
            with pytest.raises(IndexError, match="out of range"):
                run(module, (x, ids))
        else:
            torch.testing.assert_close(run(module, (x, ids)), expected)


@pytest.mark.gpu
def test_an_index_out_of_range_raises_on_a_gpu(build):
    built = build(f"{__file__}:lookups", [device_class("cuda")])
    main = relax.VirtualMachine(tvm.runtime.load_module(str(built.files[0])), tvm.cuda())["main"]
    x, ids = lookups()[1]
    assert built.has_run
    with pytest.raises(IndexError):
        main(*(tvm.runtime.tensor(each.numpy(), tvm.cuda()) for each in (x, ids + 9)))


class DiffersWhenCompiled(torch.nn.Module):
    def forward(self, x):
        return x * (3 if torch.compiler.is_compiling() else 2)


def differs(fill=1, dtype="float32"):
    return DiffersWhenCompiled(), (torch.full((4,), fill, dtype=getattr(torch, dtype)),)


@pytest.mark.parametrize(
    ("hardware", "shape"),
    [(cpu_class(1), {}), (cpu_class(1), {"fill": 0, "dtype": "int64"}), (ABSENT_GPU, {"fill": 0})],
)
def test_a_wrong_executable_is_not_written(build, tmp_path, hardware, shape):
    with pytest.raises(FarmError, match="disagrees with PyTorch"):
        build(f"{__file__}:differs", [hardware], shape=shape)
    assert not list(tmp_path.glob("*model*"))


def test_a_class_that_cannot_run_here_needs_a_winner_of_the_whole_model(tmp_path):
    hardware, place = parse_class("cpu-neoverse_v1-neon-1t"), f"{MODELS}:dense"
    tasks = MODEL_TUNER.discover(Request("dense", {}, {"model": place}), Site(hardware, Path(), tmp_path))
    kernel, whole = (
        PulledSection(
            hardware, x.workload["tuner"], MODEL_TUNER.toolchain(hardware), [PulledWinner(x.workload, x.stock[0], 1)]
        )
        for x in tasks
    )
    kernel = dataclasses.replace(kernel, toolchain=kernel_toolchain(hardware))
    with pytest.raises(MissError, match="no passed check of the whole model"):
        build_model(place, write_folder(tmp_path / "wrong", [kernel]).path, tmp_path / "m.tar", BuildOptions())
    built = build_model(
        place, write_folder(tmp_path / "right", [kernel, whole]).path, tmp_path / "m.tar", BuildOptions()
    )
    assert (built.tuned_kernels, built.has_run) == (1, False)


def test_only_its_own_unchanged_files_are_replaced(build, tmp_path):
    def refused(file):
        before = file.read_bytes()
        with pytest.raises(InputError, match=f"{file.name} exists"):
            build(f"{MODELS}:dense", embeds_parameters=False)
        assert file.read_bytes() == before

    files = [tmp_path / "model.so", tmp_path / "model.params"]
    for file in files:
        file.write_text("mine")
        refused(file)
        file.unlink()
    build(f"{MODELS}:dense", embeds_parameters=False)
    first = files[0].read_bytes()
    assert build(f"{MODELS}:dense", embeds_parameters=False, shape={"rows": 3}).files == files
    assert files[0].read_bytes() != first
    files[1].write_bytes(files[1].read_bytes() + b"!")
    refused(files[1])


def test_a_repeated_argument_is_refused():
    with pytest.raises(InputError, match="length twice"):
        build_command("m.py:f", Path("pulled"), Path("m.so"), ["length=32", "length=64"])


@pytest.mark.parametrize("other", [parse_class("cpu-sapphirerapids-avx512_vnni-16t"), cuda_class("H100", (9, 0))])
def test_it_builds_for_a_class_that_this_machine_lacks(build, other):
    built = build(f"{MODELS}:conv_net", [other], out="model.tar")
    assert built.hardware == other
    assert built.files[0].stat().st_size > 16 * 36 * 10 * 4
    assert "matmul" in built.misses


def half_precision_net(batch=2):
    nn = torch.nn
    layers = nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Conv2d(16, 24, 1), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(96, 40)
    return nn.Sequential(*layers).half(), (torch.randn(batch, 8, 6, 6).half(),)


@pytest.mark.parametrize("choices", [{"relax_pipeline": "target"}, {"ranges": {"batch": (2, 5)}}])
def test_a_build_for_hopper_has_its_templates(build, choices):
    here = device_class(torch.device("cuda"), None) if torch.cuda.is_available() else None
    hopper = here if here and here.capability == (9, 0) else cuda_class("H100", (9, 0))
    built = build(f"{__file__}:half_precision_net", [hopper], out="model.tar", **choices)
    assert built.has_run == (hopper == here)
    with tarfile.open(built.files[0]) as objects:
        assert any(b"cuTensorMapEncodeTiled" in objects.extractfile(x).read() for x in objects)


@pytest.mark.parametrize("pipeline", ["default", "target"])
def test_indices_are_checked_in_a_build_for_a_gpu(build, pipeline):
    built = build(f"{__file__}:lookups", [ABSENT_GPU], out="model.tar", relax_pipeline=pipeline)
    with tarfile.open(built.files[0]) as objects:
        assert any(b"an index is out of range" in objects.extractfile(x).read() for x in objects)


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
    assert set(calls) == {(False, True)}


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


def quantised(rows=5):
    layers = torch.nn.LayerNorm(24), torch.nn.Linear(24, 8)
    return quantized(Int8DynamicActivationInt8WeightConfig(), *layers), (torch.randn(rows, 24),)


@pytest.mark.parametrize("ranges", [{}, {"rows": (2, 9)}])
def test_a_kernel_with_several_results_is_built(build, ranges):
    (file,) = build(f"{__file__}:quantised", ranges=ranges).files  # which compares it with the model
    (output,) = run(tvm.runtime.load_module(str(file)), [torch.randn(5, 24)])
    assert output.shape == (5, 8) and output.isfinite().all()
