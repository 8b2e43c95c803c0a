"""Tests `farm.load` and the kernels that it returns."""

import gc
import math
import subprocess
import sys
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional

import farm
from farm.compiler.operators.catalog import operator
from farm.compiler.tir.build import BuiltFunction, usable
from farm.compiler.tir.targets import target_for
from farm.hardware.cpu import cpu_class
from farm.runtime import loaded_kernels
from farm.runtime.folder import PulledWinner
from farm.tuners.metaschedule.tasks import operator_task
from tests.support import tir_kernels
from tests.support.metaschedule import CONV, cpu_site, discover, gpu_site, pull

DENSE = {"m": 6, "n": 64, "k": 32}
ENTRIES = [
    {"op": "dense", "shapes": DENSE},
    {"op": "dense", "shapes": DENSE, "dtype": "float16", "bias": True, "activation": "relu"},
    {"op": "dense", "shapes": DENSE, "dtype": "int8", "name": "quantised"},
    {"op": "conv2d", "shapes": CONV, "bias": True},
    {"op": "softmax", "shapes": {"m": 3, "n": 40}},
    {"tir": "tir_kernels.py:axpy"},
    {"tir": "tir_kernels.py:two_outputs"},
]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def folder(device, tmp_path_factory):
    site = (cpu_site if device == "cpu" else gpu_site)(tmp_path_factory.mktemp("scratch"))
    return pull(tmp_path_factory.mktemp("pulled"), site, [discover(site, **entry) for entry in ENTRIES])


@pytest.fixture(scope="module")
def dense(folder):
    return farm.load(folder, "dense", **DENSE)


@pytest.fixture
def randn(device):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=device)


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def assert_linear(dense, x, weight):
    torch.testing.assert_close(dense(x, weight), functional.linear(x, weight).detach(), atol=1e-4, rtol=1e-4)


def test_tensors_may_be_strided_misaligned_or_batched(dense, randn):
    x, weight = randn(6, 32), randn(64, 32)
    assert_linear(dense, randn(32, 6).t(), randn(32, 64).t())
    assert_linear(dense, misaligned(x), misaligned(weight))
    assert_linear(dense, x.view(2, 3, 32), torch.nn.Parameter(weight))
    assert_linear(dense, x[:1].expand(6, 32), weight)
    first = dense(x, weight)
    dense(-x, weight)
    torch.testing.assert_close(first, dense(x, weight))


def test_an_op_has_pytorchs_gradients_and_a_function_refuses_to_give_any(folder, dense, randn):
    x, weight = randn(2, 3, 32).requires_grad_(), randn(64, 32).requires_grad_()
    ours, theirs = (
        torch.autograd.grad(layer(x, weight).square().sum() + x.sum(), (x, weight))
        for layer in (dense, functional.linear)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-2, rtol=1e-4)
    result, _ = farm.load(folder, "two_outputs")(randn(8, 33).requires_grad_())
    with pytest.raises(farm.InputError, match="no backward pass"):
        result.sum().backward()


def test_autocast_leaves_an_ops_gradient_as_exact_as_its_result(dense, randn, device):
    x, weight = randn(6, 32).requires_grad_(), randn(64, 32)
    with torch.autocast(device):
        result = dense(x, weight)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], weight.sum(0).expand(6, 32))


def test_an_op_has_a_tangent_and_a_function_refuses_to_give_one(folder, dense, randn):
    x, tangent, weight = randn(6, 32), randn(6, 32), randn(64, 32)
    with forward_ad.dual_level():
        result = dense(forward_ad.make_dual(x, tangent), weight)
        torch.testing.assert_close(forward_ad.unpack_dual(result).tangent, functional.linear(tangent, weight))
        with pytest.raises(farm.InputError, match="tangent"):
            farm.load(folder, "two_outputs")(forward_ad.make_dual(randn(8, 33), randn(8, 33)))


def test_weights_are_prepared_once_and_again_when_they_change(dense, randn, monkeypatch):
    x, weights = randn(6, 32), [misaligned(randn(64, 32)) for _ in range(2)]
    copies = []

    def recording(tensor):
        copy = usable(tensor)
        if tensor.shape == (64, 32):
            copies.append(weakref.ref(copy))
        return copy

    monkeypatch.setattr(loaded_kernels, "usable", recording)
    for weight in weights * 2:
        assert_linear(dense, x, weight)
    assert len(copies) == 2
    assert_linear(dense, x, weights[0].mul_(2))
    weights[1].data.mul_(2)
    assert_linear(dense, x, weights[1])
    for refresh in (dense.refresh, farm.refresh):
        before = len(copies)
        refresh()
        assert_linear(dense, x, weights[1])
        assert len(copies) == before + 1
    del weight, weights
    gc.collect()
    assert not dense._cache._entries and not any(copy() is not None for copy in copies)


def test_a_fused_optimiser_step_and_a_write_to_one_element_reach_a_loaded_kernel(dense, randn):
    x, weight = randn(6, 32), torch.nn.Parameter(misaligned(randn(64, 32)))
    weight.grad = randn(64, 32)
    assert_linear(dense, x, weight)
    torch.optim.SGD([weight], lr=0.1, fused=True).step()
    assert_linear(dense, x, weight)
    weight.data[40, 3] += 2
    assert_linear(dense, x, weight)


def test_a_change_to_an_inference_tensor_is_noticed(dense, randn):
    with torch.inference_mode():
        x, weight = randn(6, 32), randn(32, 64).t()
        assert_linear(dense, x, weight)
        weight[5, 7] += 1
        assert_linear(dense, x, weight)


def test_a_weight_that_is_first_seen_in_a_cuda_graph_is_packed_in_it(dense, randn, device):
    if device != "cuda":
        pytest.skip("only a GPU has graphs")
    x, weight, graph = randn(6, 32), randn(32, 64).t(), torch.cuda.CUDAGraph()
    dense(x, randn(32, 64).t())
    with torch.cuda.graph(graph):
        output = dense(x, weight)
    assert_linear(dense, x, weight)
    weight.data.mul_(2)
    graph.replay()
    torch.testing.assert_close(output, functional.linear(x, weight), atol=1e-4, rtol=1e-4)


def test_options_choose_between_entries(folder, randn):
    x, weight, bias = randn(6, 32).half(), randn(64, 32).half(), randn(64).half()
    output = farm.load(folder, "dense", M=6, dtype=torch.float16)(x, weight, bias)
    torch.testing.assert_close(output, functional.linear(x.float(), weight.float(), bias.float()).relu().half())
    with pytest.raises(farm.InputError, match="could be any of"):
        farm.load(folder, "dense", m=6)


def test_an_op_is_found_by_its_entrys_name_or_its_own(folder, randn):
    x, weight = (randn(*shape).mul(60).clamp(-128, 127).to(torch.int8) for shape in ((6, 32), (64, 32)))
    for kernel in (farm.load(folder, "quantised"), farm.load(folder, "dense", **DENSE, dtype="int8")):
        assert torch.equal(kernel(x, weight), (x.double() @ weight.double().t()).int())


def test_a_shared_task_is_found_by_each_entrys_name(tmp_path):
    site = cpu_site(tmp_path)
    task = discover(site, op="softmax", shapes={"m": 1, "n": 2}, name="first")
    task.workload["aliases"] = [{"name": "second", "shape": {"m": 1, "n": 2}}]
    kernel = farm.load(pull(tmp_path / "pulled", site, [task]), "second", n=2)
    torch.testing.assert_close(kernel(torch.ones(1, 2)), torch.full((1, 2), 0.5))


def test_the_unsigned_form_takes_signed_tensors(tmp_path):
    site, op = cpu_site(tmp_path), operator("dense", DENSE, "int8")
    task = operator_task(type(op)(**op.to_json() | {"unsigned": True}), site, name="dense", shape=DENSE)
    kernel = farm.load(pull(tmp_path / "pulled", site, [task]), "dense")
    x, weight = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((6, 32), (64, 32)))
    for _ in range(2):
        assert torch.equal(kernel(x, weight.bitwise_not_()), x.int() @ weight.int().t())


def test_a_convolution_takes_either_memory_format(folder, randn, monkeypatch):
    conv = farm.load(folder, "conv2d", kernel_size=(3, 3), stride=1)
    x, weight, bias = randn(2, 4, 9, 7), randn(16, 4, 3, 3), randn(16)
    expected = functional.conv2d(x.double(), weight.double(), bias.double(), padding=1).float()
    torch.testing.assert_close(conv(x, weight, bias), expected)
    x = x.contiguous(memory_format=torch.channels_last)
    main, addresses = conv._main, []
    monkeypatch.setattr(conv, "_main", lambda *tensors: addresses.append(tensors[0].data_ptr()) or main(*tensors))
    output = conv(x, weight, bias)
    assert addresses == [x.data_ptr()]
    torch.testing.assert_close(output, expected)
    assert output.is_contiguous(memory_format=torch.channels_last)


def test_axes_of_one_element_may_have_any_stride(device, randn, tmp_path):
    site = (cpu_site if device == "cpu" else gpu_site)(tmp_path)
    shape = CONV | {"batch": 1, "in_channels": 1, "height": 1, "kernel_size": 1, "padding": 0}
    conv = farm.load(pull(tmp_path / "pulled", site, [discover(site, op="conv2d", shapes=shape)]), "conv2d")
    x, weight = randn(1, 1, 1, 7), randn(16, 1, 1, 1)
    torch.testing.assert_close(conv(x, weight), x * weight.view(1, 16, 1, 1))


def test_softmax_follows_pytorch_on_masks_and_nan(folder, randn):
    x = randn(3, 40) * 50
    x[0, :9], x[1], x[2, 5] = -math.inf, -math.inf, math.nan
    torch.testing.assert_close(farm.load(folder, "softmax")(x), x.softmax(-1), equal_nan=True)


def test_functions_return_their_outputs_and_update_in_place(folder, randn):
    x = randn(8, 33)
    low, signs = farm.load(folder, "two_outputs")(x)
    assert torch.equal(low, x.amin(1)) and torch.equal(signs, x > 0)
    axpy = farm.load(folder, "axpy")
    for y in (randn(100), randn(200)[::2]):
        x, before = randn(100), y.clone()
        assert axpy(x, y) is y and y._version > 0
        torch.testing.assert_close(y, before + 2 * x)
    before = x.clone()
    torch.testing.assert_close(axpy(x, x), 3 * before)


def test_wrong_tensors_are_refused(dense, randn):
    x, weight = randn(6, 32), randn(64, 32)
    for arguments, message in [
        ((x,), r"takes 2 tensors \(x, weight\), not 1"),
        ((x[:5], weight), r"x should be torch.float32 \[6, 32\]"),
        ((x, weight.double()), "not torch.float64"),
        ((x, None), "weight should be a torch tensor"),
    ]:
        with pytest.raises(farm.InputError, match=message):
            dense(*arguments)


def test_a_miss_says_what_the_folder_has(folder, monkeypatch):
    with pytest.raises(farm.MissError, match=r"(?s)no winner for dense\(m=7\).*dense\(k=32, m=6, n=64.*axpy\(\)"):
        farm.load(folder, "dense", m=7)
    monkeypatch.setenv("TVM_NUM_THREADS", "999")
    with pytest.raises(farm.MissError, match=r"but this device is cpu-.*-999t"):
        farm.load(folder, "dense", device="cpu", **DENSE)


@pytest.mark.slow
def test_loading_needs_only_torch_and_tvm(folder):
    program = (
        "import sys; sys.modules.update(dict.fromkeys('pydantic sqlalchemy yaml typer mlflow ray xgboost'.split()));"
        f"import farm, torch; torch.set_num_threads({torch.get_num_threads()}); farm.load({str(folder)!r}, 'softmax')"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.gpu
def test_gpu_work_is_ordered_on_the_current_stream(tmp_path):
    site = gpu_site(tmp_path)
    dense = farm.load(pull(tmp_path / "pulled", site, [discover(site, **ENTRIES[0])]), "dense")
    x, weight = torch.zeros(6, 32, device="cuda"), torch.ones(64, 32, device="cuda")
    dense(x, weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        assert dense(x.fill_(1), weight).eq(32).all()


def test_a_kernel_that_takes_its_temporaries_is_given_them():
    func = tir_kernels.doubled().with_attr("global_symbol", "main")
    built = BuiltFunction.from_scheduled((func, {}), target_for(cpu_class(1)), takes_scratch=True)
    kernel = loaded_kernels.FunctionKernel(PulledWinner({"name": "doubled"}, {}, 1.0), func, built, torch.device("cpu"))
    x = torch.randn(16, 1024)
    assert built.scratch and torch.equal(kernel(x), 2 * x)


@pytest.mark.gpu
def test_calls_on_two_streams_share_no_temporary(tmp_path):
    site = gpu_site(tmp_path)
    task = discover(site, op="softmax", shapes={"m": 2048, "n": 4096})
    softmax = farm.load(pull(tmp_path / "pulled", site, [task]), "softmax")
    inputs = [torch.randn(2048, 4096, device="cuda") * scale for scale in (1, 9)]
    streams, outputs = [torch.cuda.Stream() for _ in inputs], []
    torch.cuda.synchronize()
    for x, stream in [*zip(inputs, streams, strict=True)] * 8:
        with torch.cuda.stream(stream):
            outputs.append((softmax(x), x))
    torch.cuda.synchronize()
    for output, x in outputs:
        torch.testing.assert_close(output, x.softmax(-1))
