"""Tests that the check of a quantised graph allows for values that round to a neighbouring integer, and for no more."""

import pytest
import torch

from farm.compiler.executor.executor import Executor
from farm.errors import FallbackWarning
from farm.measure.outcomes import WrongResultError
from farm.runtime.backend import graph_compiler
from farm.runtime.backend.validation import disagreement
from farm.tuners.model.bench import ModelOutputs
from farm.tuners.user_model import UserModel
from tests.support.models import in_tvm

pytestmark = pytest.mark.usefixtures("inference")


class Layers(torch.nn.Module):
    """Holds int8 layers, each of which quantises its input by rows. The options make other roundings, or faults."""

    def __init__(self, nudge=1.0, rounded=torch.round, highest=127, change=lambda x: x):
        super().__init__()
        self.weights = torch.randint(-128, 128, (6, 96, 96), generator=torch.Generator().manual_seed(0)).char()
        self.nudge, self.rounded, self.highest, self.change = nudge, rounded, highest, change

    def forward(self, x):
        for weight in self.weights:
            scale = x.abs().amax(1, keepdim=True) / 127.5 * self.nudge
            integers = (self.rounded(x * (1 / scale)) + 0).clamp(-128, self.highest).to(torch.int8)
            x = torch._int_mm(integers, weight) * scale / 720
        return self.change(x)


def with_one_element(value):
    return lambda x: x.index_put((torch.tensor(3), torch.tensor(5)), torch.tensor(value))


FAULTS = {
    "truncation": {"rounded": torch.trunc},
    "narrow range": {"highest": 100},
    "scale": {"change": lambda x: x * 1.05},
    "last column": {"change": lambda x: x * (torch.arange(96) < 95)},
    "one element": {"change": with_one_element(9.0)},
    "one NaN": {"change": with_one_element(torch.nan)},
}


def problem_with(ours, x):
    return disagreement(lambda x: [ours(*x)], lambda x: [Layers()(*x)], [x], [False])


def test_other_roundings_pass_although_most_elements_differ():
    ours, x = Layers(nudge=1 + 2**-21), torch.randn(32, 96)
    assert (~torch.isclose(ours(x), Layers()(x), 2e-3, 2e-3)).float().mean() > 0.5
    assert problem_with(ours, x) is None
    ModelOutputs(UserModel(Layers(), (x,)), [Layers()(x)]).require([ours(x)])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_among_other_roundings(fault):
    ours, x = Layers(nudge=1 + 2**-21, **FAULTS[fault]), torch.randn(32, 96)
    assert "output 0" in problem_with(ours, x)
    with pytest.raises(WrongResultError):
        ModelOutputs(UserModel(Layers(), (x,)), [Layers()(x)]).require([ours(x)])


@pytest.mark.parametrize("error", [2**-21, 0.01])
def test_the_backend_finds_a_fault_that_is_smaller_than_the_cost_of_quantising(monkeypatch, error):
    def build(program, *_):
        """Moves each divisor by a rounding and the last by `error`, and runs the kernels in their PyTorch form."""
        last = program.kernels[-1].output
        for node in program.graph.nodes:
            if node.name == "div":
                node.args = (node.args[0], node.args[1] * (1 + (error if node is last else 2**-21)))
        return Executor(program, {}, 1, False)

    monkeypatch.setattr(graph_compiler, "build_executor", build)
    monkeypatch.setattr(graph_compiler, "get_value", lambda _: None)
    monkeypatch.setattr(graph_compiler, "put_value", lambda *_: None)
    model, x = Layers(), torch.randn(32, 96)
    if error > 1e-3:
        with pytest.warns(FallbackWarning, match="disagrees"):
            in_tvm(model)(x)
    else:
        assert (in_tvm(model)(x) - model(x)).norm() > 0.005 * model(x).norm()
