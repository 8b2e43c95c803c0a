"""Tests `torch.compile(model, backend="farm")` against eager PyTorch."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from farm.errors import FallbackWarning, InputError, MissError, MissWarning
from farm.runtime.backend import compile_graph, graph_compiler
from farm.runtime.backend.options import parse_options
from farm.runtime.folder import write_folder
from tests.support.models import DEVICES, assert_compiles, assert_same, dense, in_tvm, operators_run, transformer

pytestmark = pytest.mark.usefixtures("inference")


@pytest.mark.parametrize("device", DEVICES)
def test_inputs_as_users_pass_them(device):
    def function(x, flag, scalar, number, unused):
        return torch.where(flag, x * scalar, x + number), ~flag, scalar + 1

    compiled, pool = in_tvm(function), torch.randn(200, device=device)
    flag, scalar = torch.rand(8, device=device) > 0.5, torch.tensor(3.0, device=device)
    for x in (pool[:64].view(8, 8), pool[1:65].view(8, 8), pool[:128:2].view(8, 8).T, pool[:8].expand(8, 8)):
        assert_same(compiled, function, x, flag, scalar, 2.0, pool)


@pytest.mark.parametrize("view", [torch.conj, lambda x: x.conj().imag])
def test_a_view_whose_memory_lacks_its_sign_runs_in_pytorch(view):
    def function(x):
        return (x.imag if x.is_complex() else x) * 2 + 1

    compiled, x = in_tvm(function), view(torch.randn(4, 16, dtype=torch.complex64))
    with pytest.warns(FallbackWarning, match="negated or conjugated view"):
        assert_same(compiled, function, x)
    assert_same(compiled, function, x)


@pytest.mark.parametrize("device", DEVICES)
def test_results_outlive_later_calls_and_tvm_computes_them(device):
    model, (ids, mask) = transformer()
    model, mask, compiled = model.to(device), mask.to(device), in_tvm(model)
    inputs = [torch.randint_like(ids, 50).to(device) for _ in range(5)]
    results = [compiled(x, mask) for x in inputs]
    torch.testing.assert_close(results, [model(x, mask) for x in inputs], rtol=1e-4, atol=1e-4)
    assert not operators_run(compiled, inputs[0], mask) & {"addmm", "mm", "native_layer_norm"}


def test_outputs_have_eagers_strides_and_aliases():
    conv = nn.Conv2d(4, 8, 1)

    def function(x):
        y = conv(x)
        return y, y[:, 1:].transpose(0, 2), y.clone(), x[1:], x.clone(), conv.bias * 2, x.mT + 1

    x = torch.randn(2, 4, 3, 5)
    compiled = in_tvm(function)
    y, part, copy, tail, own, constant, _ = outputs = assert_same(compiled, function, x)
    assert [output.stride() for output in outputs] == [output.stride() for output in function(x)]
    assert part.untyped_storage() is y.untyped_storage()
    assert tail.data_ptr() == x[1].data_ptr()
    assert copy.data_ptr() != y.data_ptr()
    assert own.data_ptr() != x.data_ptr()
    constant.zero_()
    assert_same(compiled, function, x)


def test_an_input_that_is_changed_in_place_changes_once():
    x = torch.zeros(8)
    assert in_tvm(lambda x: x.add_(1) * 2)(x).tolist() == [2] * 8
    assert x.tolist() == [1] * 8


@pytest.mark.parametrize("dynamic", [None, True])
def test_new_shapes_and_numbers_recompile(dynamic):
    layer = nn.Linear(8, 8)

    def function(x, scale):
        return layer(x).view(x.shape[0], 2, -1) * scale, x.shape[0] + 1

    compiled = in_tvm(function, dynamic=dynamic)
    for rows, scale in ((3, 0.5), (5, 0.25), (5, 2.0), (3, 0.5)):
        assert_same(compiled, function, torch.randn(rows, 8), scale)
    assert_compiles(layer, torch.randn(0, 8))


def test_an_index_out_of_range_raises_and_the_model_goes_on():
    model, (ids, mask) = transformer()
    compiled = in_tvm(model)
    for wrong in (50, -1, 2**40):
        with pytest.raises(IndexError):
            compiled(torch.full_like(ids, wrong), mask)
        assert_same(compiled, model, ids, mask)


def test_a_nan_is_not_equal_to_itself():
    special = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, -1.5])
    assert_compiles(lambda x: (x.isfinite(), x == x, x >= x, x != x, x - x, ~(x > 1), ~(x == 0)), special)
    assert_compiles(torch.nan_to_num, special)


def test_pytorch_concatenates_hundreds_of_parts():
    with pytest.warns(FallbackWarning, match="aten.cat"):
        assert_compiles(lambda x: torch.cat([x] * 200) + 1, torch.randn(8))


def test_threads_do_not_share_intermediate_results():
    model, (ids, mask) = transformer()
    compiled, inputs = in_tvm(model), [torch.randint_like(ids, 50) for _ in range(200)]
    expected = [compiled(x, mask) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(lambda x: compiled(x, mask)), inputs))
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_an_unknown_operator_runs_in_pytorch_with_one_warning():
    layer = nn.Linear(8, 8)

    def function(x):
        return layer(layer(x).sort().values).sort().values + 1

    compiled, x = in_tvm(function), torch.randn(4, 8)
    with pytest.warns(FallbackWarning, match="aten.sort") as caught:
        for _ in range(2):
            assert_same(compiled, function, x)
    assert [warning.category for warning in caught].count(FallbackWarning) == 1
    assert "addmm" not in operators_run(compiled, x)


def test_a_graph_without_outputs_runs_in_pytorch():
    def function(x):
        x.mul_(2)

    x = torch.ones(4)
    with pytest.warns(FallbackWarning, match="no outputs.*mul_"):
        in_tvm(function)(x)
    assert x.tolist() == [2] * 4


def test_control_flow_runs_in_pytorch():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,))

    with pytest.warns(FallbackWarning, match="cond"):
        assert in_tvm(function)(torch.ones(2)).tolist() == [2, 2]


def test_a_users_operator_is_called_once_for_each_call():
    calls = []

    @torch.library.custom_op("farm_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        calls.append(x.shape)
        return x * 2

    twice.register_fake(torch.empty_like)
    with pytest.warns(FallbackWarning, match="farm_tests.twice"):
        assert in_tvm(lambda x: twice(x + 1) + 1, keep_pytorch=True)(torch.ones(2)).tolist() == [5, 5]
    assert len(calls) == 1


def test_random_numbers_are_drawn_as_in_eager():
    def function(x):
        return x + torch.rand_like(x)

    results, x = [], torch.ones(8)
    with pytest.warns(FallbackWarning, match="rand"):
        for form in (function, in_tvm(function)):
            torch.manual_seed(1)
            results.append([form(x), form(x)])
    torch.testing.assert_close(*results)


def test_a_users_random_operator_gets_the_gradient_of_the_call_that_was_made():
    @torch.library.custom_op("farm_tests::noise", mutates_args=())
    def noise(x: torch.Tensor) -> torch.Tensor:
        return torch.rand_like(x)

    noise.register_fake(torch.empty_like)
    x = torch.ones(8, requires_grad=True)
    with torch.enable_grad(), pytest.warns(FallbackWarning, match="trains"):
        y = in_tvm(lambda x: x * noise(x.detach()))(x)
        y.sum().backward()
    assert torch.equal(x.grad, y)


def test_forward_mode_gradients_are_eagers():
    compiled, x = in_tvm(lambda x: x.sin() * 2), torch.randn(8)
    compiled(x)
    with forward_ad.dual_level(), pytest.warns(FallbackWarning, match="forward mode"):
        tangent = forward_ad.unpack_dual(compiled(forward_ad.make_dual(x, torch.ones(8)))).tangent
    torch.testing.assert_close(tangent, 2 * x.cos())


def test_a_float_of_minus_zero_does_not_get_the_version_for_zero():
    compiled = in_tvm(lambda x, scale: 1 / (x * scale))
    assert [compiled(torch.ones(2), scale)[0] for scale in (1.0, 2.0, 0.0, -0.0)] == [1, 0.5, torch.inf, -torch.inf]


def test_gradients_are_eagers():
    model, x = nn.Linear(32, 48), torch.randn(8, 32)
    compiled = in_tvm(model)
    with torch.enable_grad():
        x.requires_grad_()
        found = [torch.autograd.grad(form(x).mul_(2).sum(), [x, *model.parameters()]) for form in (compiled, model)]
        assert "addmm" not in operators_run(compiled, x)
    torch.testing.assert_close(*found)
    assert not compiled(x).requires_grad


def test_training_runs_in_pytorch():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    with torch.enable_grad(), pytest.warns(FallbackWarning, match="it trains"):
        in_tvm(model)(torch.randn(8, 4)).sum().backward()
    assert model[0].weight.grad is not None
    assert model[1].num_batches_tracked == 1


def test_autocast():
    model, inputs = dense()
    with torch.autocast("cpu", torch.bfloat16):
        assert assert_compiles(model, *inputs, tolerance=3e-2).dtype == torch.bfloat16


def test_a_miss_is_reported_or_refused(tmp_path):
    model, inputs = dense()
    folder = write_folder(tmp_path / "empty", []).path
    with pytest.warns(MissWarning, match=r"matmul_relu \[8, 48\]"):
        assert_same(in_tvm(model, database=folder), model, *inputs)
    with pytest.raises(MissError, match="holds no metaschedule winners"):
        in_tvm(model, database=folder, strict=True)(*inputs)
    with pytest.raises(MissError, match="no database"):
        in_tvm(model, strict=True)(*inputs)
    with pytest.raises(InputError, match="nowhere"):
        in_tvm(model, database=tmp_path / "nowhere")(*inputs)


def test_pytorch_keeps_a_graph_that_it_runs_faster(monkeypatch, caplog):
    model, inputs = dense()
    monkeypatch.setattr(graph_compiler, "quick_benchmark", lambda *_: [2000, 1000])
    compiled = in_tvm(model, keep_pytorch=True)
    assert_same(compiled, model, *inputs)
    assert "addmm" in operators_run(compiled, *inputs)
    assert "1000 µs against 2000" in caplog.text


def test_a_wrong_kernel_is_not_served(monkeypatch):
    model, inputs = dense()
    monkeypatch.setattr(graph_compiler, "build_executor", lambda *_: lambda args: [torch.ones(8, 48)])
    with pytest.warns(FallbackWarning, match="disagrees"):
        assert_compiles(model, *inputs)


@pytest.mark.parametrize("level", [0, 3])
def test_opt_level(level):
    model, inputs = dense()
    assert_same(in_tvm(model, opt_level=level), model, *inputs)


@pytest.mark.parametrize(
    "options", [{"databse": "x"}, {"opt_level": 4}, {"trials": 0}, {"scheduler": "ansor"}, {"strict": "no"}]
)
def test_bad_options_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        compile_graph(None, [], options=options)


def test_the_scheduler_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("TVM_SCHEDULER", "auto_scheduler")
    with pytest.warns(UserWarning, match="Ansor"):
        assert parse_options({}).scheduler == "meta_schedule"
    with warnings.catch_warnings(action="error"):
        assert parse_options({"scheduler": "default"}).scheduler == "default"


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_work_is_ordered_on_the_current_stream(cuda_graphs):
    model, (x,) = dense()
    model, x = model.cuda(), x.cuda()
    compiled, stream, late = in_tvm(model, cuda_graphs=cuda_graphs), torch.cuda.Stream(), torch.zeros_like(x)
    for step in range(1, 6):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            result = compiled(late.copy_(x * step))
        stream.synchronize()
        torch.testing.assert_close(result, model(x * step), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_cublas_and_tvm_share_a_cuda_graph(monkeypatch):
    model, inputs = transformer()
    model, inputs = model.cuda(), [x.cuda() for x in inputs]
    monkeypatch.setattr(graph_compiler, "quick_benchmark", lambda *_: [0, 1])
    compiled = in_tvm(model, keep_pytorch=True)
    for _ in range(3):
        assert_same(compiled, model, *inputs, tolerance=1e-4)
    assert "addmm" not in operators_run(compiled, *inputs)
    model.query.weight.mul_(2)
    assert_same(compiled, model, *inputs, tolerance=1e-4)
