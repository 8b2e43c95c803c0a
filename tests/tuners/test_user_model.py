from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from farm.campaign.plan import plan_campaign
from farm.errors import InputError
from farm.measure.outcomes import UncheckableError, WrongResultError
from farm.measure.tensors import moved, tensors_in
from farm.tuners.user_model import EagerOutputs, Model


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ("space: {max_fusion_sise: [4]}", "did you mean 'max_fusion_size'"),
        ("space: {max_fusion_size: [true]}", "max_fusion_size should be a positive integer"),
        ("space: {fusion_order: best}", "roofline or nearest"),
        ("shapes: [{rows: 4}]", "unknown key 'rows'"),
        ("fusion_trials: 0", "fusion_trials"),
    ],
)
def test_a_bad_entry_is_refused_without_running_the_model(tmp_path, keys, complaint):
    (tmp_path / "net.py").write_text("def net():\n    raise SystemExit\n")
    (tmp_path / "campaign.yaml").write_text(f"workloads:\n  - inductor: net.py:net\n    {keys}\n")
    with pytest.raises(InputError, match=complaint):
        plan_campaign(tmp_path / "campaign.yaml")


@pytest.mark.parametrize(("body", "complaint"), [("return 3", "should return"), ("1 / 0", "ZeroDivisionError")])
def test_a_function_that_gives_no_model_is_bad_input(tmp_path, body, complaint):
    (tmp_path / "no_model.py").write_text(f"def net():\n    {body}\n")
    with pytest.raises(InputError, match=complaint):
        Model.load(tmp_path, {"inductor": "no_model.py:net", "shape": {}})


def deep(dtype):
    torch.manual_seed(0)
    layers = [layer for _ in range(6) for layer in (torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.LayerNorm(64))]
    return Model(torch.nn.Sequential(*layers).to(dtype), (torch.randn(16, 64).to(dtype),), False)


@pytest.mark.parametrize(("dtype", "fault"), [(torch.float32, 1.001), (torch.float16, 1.1), (torch.bfloat16, 2)])
def test_other_rounding_passes_and_a_fault_does_not(dtype, fault):
    model = deep(dtype)
    eager, exact = EagerOutputs(model), model.widened(torch.float64)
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
    model = Model(Counting(), (torch.ones(2),), False)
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
    model = Model(Decoder(), (torch.ones(2), torch.ones(2)), False)
    eager = EagerOutputs(model)
    eager.require(model.run(model.module))
    with pytest.raises(WrongResultError):
        eager.require(model.run(lambda *inputs: model.module(*inputs, errors)))


@dataclass(slots=True)
class Answer:
    logits: torch.Tensor
    extras: dict


def test_tensors_are_found_in_any_holder():
    first, second, third = torch.ones(3).unbind()
    cache = SimpleNamespace(values=[third], keys=(second,), layer=torch.nn.Linear(1, 1))
    cache.owner = answer = Answer(first, {"cache": cache, "name": "text"})
    assert list(map(id, tensors_in(answer))) == list(map(id, (first, second, third)))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_moved_inputs_keep_their_identity_strides_and_shared_memory(device):
    x = torch.ones(4, 6)
    inputs = (x, x, Answer(x[1:, ::2], {"row": x[0].expand(3, 6)}))
    before, after = tensors_in(inputs), tensors_in(moved(inputs, device))
    assert after[0] is after[1] and {tensor.device.type for tensor in after} == {device}
    assert [(t.shape, t.stride(), t.storage_offset()) for t in after] == [
        (t.shape, t.stride(), t.storage_offset()) for t in before
    ]
    assert all(tensor.untyped_storage() is after[0].untyped_storage() for tensor in after)


def test_a_random_model_is_uncheckable():
    with pytest.raises(UncheckableError):
        EagerOutputs(Model(torch.nn.Dropout(), (torch.ones(64),), False))
