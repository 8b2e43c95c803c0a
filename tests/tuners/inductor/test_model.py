import pytest
import torch

from farm.errors import InputError
from farm.measure.outcomes import UncheckableError, WrongResultError
from farm.tuners.inductor.model import InductorModel, calibrated_outputs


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


def test_a_random_model_is_uncheckable():
    with pytest.raises(UncheckableError):
        calibrated_outputs(InductorModel(torch.nn.Dropout(), (torch.ones(64),), False))
