import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from farm.errors import InputError
from farm.measure.outcomes import UncheckableError, WrongResultError
from farm.tuners.inductor.model import InductorModel, calibrated_outputs
from farm.tuners.inductor.precision import use_tf32


@pytest.mark.parametrize(("body", "complaint"), [("return 3", "should return"), ("1 / 0", "ZeroDivisionError")])
def test_a_function_that_gives_no_model_is_bad_input(tmp_path, body, complaint):
    (tmp_path / "no_model.py").write_text(f"def net():\n    {body}\n")
    with pytest.raises(InputError, match=complaint):
        InductorModel.load(tmp_path, "no_model.py:net", {})


def deep(dtype):
    torch.manual_seed(0)
    layers = [layer for _ in range(6) for layer in (torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.LayerNorm(64))]
    return InductorModel(torch.nn.Sequential(*layers).to(dtype), (torch.randn(16, 64).to(dtype),), False)


@pytest.mark.parametrize(("dtype", "fault"), [(torch.float32, 1.001), (torch.float16, 1.1), (torch.bfloat16, 2)])
def test_other_rounding_passes_and_a_fault_does_not(dtype, fault):
    model = deep(dtype)
    eager, exact = calibrated_outputs(model), model.widened(torch.float64)
    eager.require([tensor.to(dtype) for tensor in exact.run(exact.module)])
    with pytest.raises(WrongResultError):
        eager.require([eager.tensors[0] * fault])
    with pytest.raises(WrongResultError, match="returns or changes 0 tensors"):
        eager.require([])


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return {"sum": x.add_(self.calls.add_(1))}


def test_every_run_starts_from_the_same_inputs_and_buffers():
    model = InductorModel(Counting(), (torch.ones(2),), False)
    assert [model.run(model.module)[0].tolist() for _ in range(2)] == [[2, 2], [2, 2]]


class Decoder(torch.nn.Module):
    """Its output says nothing of what it stores."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(2))
        self.register_buffer("position", torch.zeros(()))
        self.register_buffer("mask", torch.tensor([-torch.inf, torch.nan]).expand(2, 2))

    def forward(self, x, log, errors=(0, 0, 0)):
        self.cache.add_(x + errors[0])
        self.position = self.position + 1 + errors[1]
        log.mul_(3 + errors[2])
        return x * 2


@pytest.mark.parametrize("errors", [(1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, -2)])
def test_what_a_model_stores_is_checked_too(errors):
    model = InductorModel(Decoder(), (torch.ones(2), torch.ones(2)), False)
    eager = calibrated_outputs(model)
    eager.require(model.run(model.module))
    with pytest.raises(WrongResultError):
        eager.require(model.run(lambda *inputs: model.module(*inputs, errors)))


class Applying(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize(
    "draw", [torch.nn.functional.dropout, lambda x: x + torch.randn_like(x), lambda x: x.multinomial(8) + x[:8]]
)
def test_a_random_model_is_checked_against_a_reference_that_draws_other_numbers(draw):
    def reference(x):
        torch.rand(1)
        return draw(x)

    model = InductorModel(Applying(draw), (torch.ones(64),), False)
    right = calibrated_outputs(model, reference)
    assert model.is_random
    right.require(model.run(reference))
    for wrong in (model.module, lambda x: reference(x) * 1.01):
        with pytest.raises(WrongResultError):
            right.require(model.run(wrong))


def test_a_model_that_seldom_draws_another_token_is_random():
    assert InductorModel(Applying(lambda x: x.multinomial(1)), (torch.tensor([0.3, 0.7]),), False).is_random


def test_a_model_whose_output_rounding_decides_is_uncheckable():
    with pytest.raises(UncheckableError, match="rounding"):
        calibrated_outputs(InductorModel(Applying(lambda x: (x * 1e9).sin()), (torch.rand(64),), False))


class Positional(torch.nn.Module):
    """Fills a table and a mask in its first call, and remembers that in an attribute."""

    def __init__(self, fill):
        super().__init__()
        self.register_buffer("table", torch.zeros(2))
        self.register_buffer("mask", torch.zeros(2))
        self.weight = torch.nn.Parameter(torch.zeros(2))
        self.fill, self.notes = fill, {"filled": []}

    def forward(self, x):
        if not self.notes["filled"]:
            self.fill(self)
            self.mask[1] = -torch.inf
            self.notes["filled"].append(len(x))
        return x + self.table[-2:] + self.weight


FILLS = {
    "in place": lambda module: module.table.fill_(5),
    "assigned": lambda module: setattr(module, "table", torch.full((3,), 5.0)),
    "resized": lambda module: module.table.resize_(7).fill_(5),
    "data": lambda module: setattr(module.table, "data", torch.full((3,), 5.0)),
    "registered": lambda module: module.register_buffer("table", torch.full((3,), 5.0), persistent=False),
    "a weight": lambda module: module.weight.add_(5),
}


@pytest.mark.parametrize("fill", FILLS)
def test_a_model_that_fills_a_buffer_in_its_first_call_gives_its_own_outputs_in_every_run(fill):
    module = Positional(FILLS[fill])
    model, outputs = InductorModel(module, (torch.ones(2),), False), []
    eager = calibrated_outputs(model)
    for _ in range(2):
        eager.require(model.run(lambda x: outputs.append(module(x)) or outputs[-1]))
    assert [each.tolist() for each in outputs] == [[6, 6]] * 4
    assert module.notes == {"filled": []} and module.table.tolist() == module.weight.tolist() == [0, 0]
    with pytest.raises(WrongResultError):  # a fault in the later calls alone
        eager.require(model.run(lambda x: bool(module.notes["filled"]) + module(x)))


class Appending(torch.nn.Module):
    """Has room for two calls, and grows a cache that it is given."""

    def __init__(self):
        super().__init__()
        self.register_buffer("history", torch.zeros(2))
        self.step = 0

    def forward(self, x, cache):
        self.history[self.step] += x.add_(1).sum()
        self.step += 1
        cache.keys = torch.cat([cache.keys, x])
        return cache.keys * self.history.sum()


def test_each_timed_call_repeats_the_last_checked_one():
    model = InductorModel(Appending(), (torch.ones(1), SimpleNamespace(keys=torch.ones(1))), False)
    for _ in range(2):
        with model.repeating():
            for _ in range(3):
                model.undo_call()
                assert model.module(*model.inputs).tolist() == [4, 8]
    assert model.module.step == 0 and model.inputs[1].keys.tolist() == [1]


def test_a_model_that_can_be_called_only_once_is_run_once():
    module = Appending()
    module.step = 1
    model = InductorModel(module, (torch.ones(1), SimpleNamespace(keys=torch.ones(1))), False)
    assert model.calls == 1 and [model.run(module)[0].tolist() for _ in range(2)] == [[2, 4], [2, 4]]


def test_a_lazy_module_keeps_the_weights_that_it_makes():
    model = InductorModel(torch.nn.LazyLinear(3), (torch.ones(2, 4),), False)
    calibrated_outputs(model).require(model.run(model.module))
    assert model.calls == 1


class Request:
    __slots__ = ("lock", "served", "x")

    def __init__(self):
        self.lock, self.x = threading.Lock(), torch.ones(2, requires_grad=True) * 2

    def __reduce__(self):
        raise TypeError("a request cannot be copied")


class Serving(torch.nn.Module):
    def forward(self, request, stream):
        assert not hasattr(request, "served")
        request.served = True
        return request.x.mul_(3)


def test_inputs_need_not_be_copyable():
    model = InductorModel(Serving(), (Request(), (each for each in ())), False).to("cpu")
    assert [model.run(model.module)[0].tolist() for _ in range(2)] == [[6, 6], [6, 6]]
    wide = model.widened(torch.float64)
    assert wide.run(wide.module)[0].dtype == torch.float64


@pytest.mark.filterwarnings("ignore:.*(beta state|deprecated)")
@pytest.mark.parametrize(
    "pack",
    [
        lambda x: torch.quantize_per_tensor(x, 0.5, 0, torch.qint8),
        lambda x: torch.quantize_per_channel(x, torch.ones(2), torch.zeros(2, dtype=torch.long), 0, torch.qint8),
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda x: x.to(torch.float8_e4m3fn),
    ],
)
@pytest.mark.parametrize("is_changed", [False, True])
def test_quantised_and_sparse_buffers_are_compared_and_restored(pack, is_changed):
    def unpacked(tensor):
        return tensor.dequantize() if tensor.is_quantized else tensor.to_dense().float()

    class Packed(torch.nn.Module):
        def forward(self, x, factor=2):
            if is_changed:
                self.matrix.copy_(pack(unpacked(self.matrix) * factor))
            return x + 1

    module = Packed()
    module.register_buffer("matrix", pack(torch.eye(2)))
    model = InductorModel(module, (torch.ones(2),), False)
    eager = calibrated_outputs(model)
    eager.require(model.run(module))
    assert unpacked(module.matrix).tolist() == [[1, 0], [0, 1]]
    if is_changed:
        with pytest.raises(WrongResultError):
            eager.require(model.run(lambda x: module(x, 4)))


NET = "import torch\ndef net():\n    return torch.nn.ReLU(), (torch.ones(1),)\n"
HIGH = "torch.set_float32_matmul_precision('high')\n"
FILES = {
    "at_top.py": (NET + HIGH, True),
    "by_flag.py": (NET + "torch.backends.cuda.matmul.allow_tf32 = True", True),
    "in_general.py": (NET + "torch.backends.fp32_precision = 'tf32'", True),
    "by_neighbour.py": (NET + "import at_top", True),
    "by_same_neighbour.py": ("from at_top import net", True),
    "switched_off.py": (NET + "import at_top\ntorch.set_float32_matmul_precision('highest')", False),
    "unset.py": (NET, False),
    "precise_nets/__init__.py": (NET, False),
    "precise_nets/fast.py": (NET + HIGH, True),
    "precise_nets/relative.py": (NET + "from . import fast", True),
    "precise_nets/exact.py": (NET, False),
}


@pytest.mark.parametrize("step", [1, -1])
def test_a_files_own_precision_holds_in_every_task_and_for_no_other_file(tmp_path, monkeypatch, step):
    monkeypatch.setattr("farm.tuners.inductor.precision._set_by", {})
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "precise_nets").mkdir()
    for name, (text, _) in FILES.items():
        (tmp_path / name).write_text(text)
    try:
        for name in list(FILES)[::step] * 2:
            assert InductorModel.load(tmp_path, f"{name}:net", {}).tf32 == FILES[name][1], name
    finally:
        torch.backends.fp32_precision = "none"
        use_tf32(False)
        for name in FILES:
            sys.modules.pop(name.removesuffix(".py").removesuffix("/__init__").replace("/", "."), None)


@pytest.mark.gpu
@pytest.mark.parametrize("fill", ["in place", "resized", "a weight"])
def test_the_state_is_restored_on_a_gpu(fill):
    model = InductorModel(Positional(FILLS[fill]), (torch.ones(2),), False).to("cuda")
    assert [model.run(model.module)[0].tolist() for _ in range(2)] == [[6, 6], [6, 6]]
    assert model.module.weight.is_cuda and model.module.weight.tolist() == [0, 0]
