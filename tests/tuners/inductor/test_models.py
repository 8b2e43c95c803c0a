import pytest
import torch

from farm.campaign.plan import plan_campaign
from farm.errors import InputError
from farm.measure.outcomes import UncheckableError, WrongResultError
from farm.tuners.inductor.models import EagerOutputs, Model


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
    with pytest.raises(WrongResultError, match="returns 0 tensors"):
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


def test_a_random_model_is_uncheckable():
    with pytest.raises(UncheckableError):
        EagerOutputs(Model(torch.nn.Dropout(), (torch.ones(64),), False))
