"""Tests that the check of a whole graph finds wrong results, whatever the first input, and lets rounding pass."""

import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from farm.compiler.executor import toolchain as model_toolchain
from farm.compiler.graph.program import lower
from farm.compiler.tir import toolchain as kernel_toolchain
from farm.errors import FallbackWarning
from farm.hardware.classes import parse_class
from farm.runtime.backend import graph_compiler
from farm.runtime.backend.probes import asserted_inputs, asserted_results
from farm.runtime.backend.user_operators import user_calls
from farm.runtime.backend.validation import disagreement
from farm.runtime.backend.winners import ProgramWinners, TimedWinner
from tests.support.models import DEVICES, assert_same, in_tvm, operators_run

pytestmark = pytest.mark.usefixtures("inference")


def compare(ours, theirs, *inputs):
    return disagreement(lambda x: [ours(*x)], lambda x: [theirs(*x)], inputs, [False] * len(inputs))


def last_changed(x):
    x = x.clone()
    x.view(-1)[-1] += 1
    return x


WRONG = {
    "integers": (lambda x: x * 3 + 1, lambda x: x * 3, torch.arange(9)),
    "one integer": (last_changed, lambda x: x, torch.arange(5000)),
    "one float": (last_changed, lambda x: x * 1, torch.linspace(-1, 1, 5000)),
    "booleans": (lambda x: x > 0.5, lambda x: x > 0, torch.linspace(-1, 1, 64)),
    "argmax": (lambda x: x.argmin(1), lambda x: x.argmax(1), torch.zeros(4, 16)),
    "complex": (lambda x: x * 1j, lambda x: x * 2j, torch.ones(4)),
    "zeros": (lambda x: x * 3, lambda x: x * 2, torch.zeros(8)),
    "bfloat16": (lambda x: x * 3, lambda x: x * 2, torch.zeros(8, dtype=torch.bfloat16)),
    "ones": (lambda x: x * x, lambda x: x * 1, torch.ones(8)),
    "NaN": (lambda x: x + 1, lambda x: x + 2, torch.full((8,), torch.nan)),
    "broadcast zeros": (lambda x: x * 3, lambda x: x * 2, torch.zeros(8).expand(4, 8)),
    "integer zero": (lambda x: x * 3, lambda x: x * 2, torch.tensor(0)),
    "false": (lambda x: x ^ x, lambda x: x & x, torch.zeros(8, dtype=torch.bool)),
    "positive domain": (lambda x: x.log2().sum(), lambda x: x.log().sum(), torch.ones(64)),
    "beside a mask": (
        lambda x: torch.cat([x * 3, x - 1e30, x - 1e30]),
        lambda x: torch.cat([x * 2, x - 1e30, x - 1e30]),
        torch.ones(8),
    ),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_output_is_found(name, device):
    ours, theirs, x = WRONG[name]
    assert "output 0" in compare(ours, theirs, x.to(device))
    assert compare(theirs, theirs, x.to(device)) is None


def test_floats_are_probed_where_other_indices_are_refused():
    index, x = torch.zeros(4, dtype=torch.int64), torch.zeros(1, 8)
    assert compare(lambda x, i: x[i] * 3, lambda x, i: x[i] * 2, x, index)
    assert compare(lambda x, i: x[i] * 2, lambda x, i: x[i] * 2, x, index) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "last",
    [lambda y: y.argmax(-1), lambda y: y > 0, lambda y: (y * 50).floor(), lambda y: y.argsort(), torch.reciprocal],
)
def test_rounding_may_tip_a_result(dtype, last):
    weights = [(torch.randn(64, 64) / 8).to(dtype) for _ in range(3)]

    def network(x, inner):
        for weight in weights:
            x = x.to(inner).tanh() @ weight.to(inner)
        return last(x.to(dtype))

    for rows in (1, 1, 1, 300):
        x = torch.randn(rows, 64).to(dtype)
        assert compare(lambda x: network(x, torch.float64), lambda x: network(x, dtype), x) is None


def test_a_right_graph_costs_two_calls_and_keeps_its_weights_and_the_seed():
    seen, weight, state = [], torch.ones(4), torch.get_rng_state()

    def run(inputs):
        seen.append(inputs[1])
        return [inputs[0] * inputs[1]]

    assert disagreement(run, run, [torch.zeros(4), weight], [False, True]) is None
    assert [x is weight for x in seen] == [True] * 4
    assert torch.equal(torch.get_rng_state(), state)


def test_inputs_that_could_fail_an_assertion_are_known():
    def function(table, ids, shifted, position, x):
        embed = nn.functional.embedding
        return embed(ids.view(-1), table), embed(shifted - 1, table), x[position.long()] + ids.cumsum(0)

    ones = [torch.ones(2, dtype=torch.int64) for _ in range(2)]
    module = make_fx(function)(torch.ones(3, 2), *ones, torch.ones(2), torch.ones(2))
    assert asserted_inputs(module) == [False, False, True, True, False]


@pytest.fixture
def doubling(monkeypatch):
    """Makes every compiled graph return twice the right values."""
    build = graph_compiler.build_executor

    def wrong(*args):
        executor = build(*args)
        return lambda inputs: [x * 2 for x in executor(inputs)]

    monkeypatch.setattr(graph_compiler, "build_executor", wrong)


@pytest.mark.parametrize("device", DEVICES)
def test_a_warm_up_on_padding_does_not_pass_a_wrong_graph(doubling, device):
    model = nn.Sequential(nn.Embedding(9, 4, padding_idx=0), nn.Tanh()).to(device)
    compiled = in_tvm(model)
    with pytest.warns(FallbackWarning, match="disagrees"):
        compiled(torch.zeros(6, dtype=torch.int64, device=device))
    assert_same(compiled, model, torch.arange(6, device=device))


def test_a_graph_that_draws_random_numbers_is_checked(doubling):
    with pytest.warns(FallbackWarning) as caught:
        assert in_tvm(lambda x: x + torch.rand_like(x))(torch.ones(8)).max() <= 2
    assert any("disagrees" in str(x.message) for x in caught)


CALLS = []


@torch.library.custom_op("farm_tests::ranked", mutates_args=())
def ranked(x: torch.Tensor, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    CALLS.append(scale)
    return x * scale, x.argsort()


ranked.register_fake(lambda x, _: (torch.empty_like(x), torch.empty_like(x, dtype=torch.int64)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("fault", "dynamic"), [(None, False), (None, True), ("sin", False), ("tanh", False)])
def test_a_graph_with_a_users_operator_is_checked_on_both_sides_of_it(monkeypatch, fault, dynamic, device):
    def function(x):
        values, order = ranked(x.sin(), 2.0)
        return ranked(values.tanh(), 3.0)[0][order] + values

    def lowered_wrongly(module, weights):
        wrong = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
        for node in wrong.graph.find_nodes(op="call_function", target=getattr(torch.ops.aten, fault).default):
            node.target = torch.ops.aten.neg.default  # which is right on zeros
        return lower(wrong, weights)

    if fault:
        monkeypatch.setattr(graph_compiler, "lower", lowered_wrongly)
    compiled, x = in_tvm(function, dynamic), torch.randn(24, device=device)
    CALLS.clear()
    with pytest.warns(FallbackWarning) as caught:
        first, second = compiled(torch.zeros_like(x)), compiled(x)
    assert CALLS == [2, 3, 2, 3]
    torch.testing.assert_close((first, second), (torch.zeros_like(x), function(x)))
    assert any("disagrees" in str(x.message) for x in caught) == ("tanh" in operators_run(compiled, x)) == bool(fault)


def test_only_the_indices_that_a_users_operator_gives_stay_as_they_are_on_a_gpu():
    def function(x):
        values, order = ranked(x.sin(), 2.0)
        return values[order]

    module = make_fx(function, tracing_mode="fake")(torch.randn(5))
    (call,) = user_calls(module)
    assert asserted_inputs(module) == [True] and asserted_inputs(module, [call]) == [False]
    assert asserted_results(module, [call]) == {(call.target, torch.int64)}


def test_a_record_vouches_only_for_the_graph_that_was_checked(doubling, monkeypatch):
    x, y, programs = torch.randn(8, 8), torch.randn(8, 8), []
    monkeypatch.setattr(graph_compiler, "lower", lambda *a, **k: programs.append(lower(*a, **k)) or programs[-1])
    with pytest.warns(FallbackWarning, match="disagrees"):
        in_tvm(lambda x, y: (x @ y) @ x)(x, y)
    timed = {programs[0].timing_key: TimedWinner({"attention": "tvm"}, 1, 2)}
    winners = ProgramWinners(models=timed, checked={programs[0].key})
    monkeypatch.setattr(graph_compiler.GraphCompiler, "_winners", lambda *_: winners)
    torch.testing.assert_close(in_tvm(lambda a, b: (a @ b) @ a)(x, y), 2 * (x @ y) @ x)
    with pytest.warns(FallbackWarning, match="disagrees"):
        in_tvm(lambda x, y: (x @ y) @ y)(x, y)
    assert programs[-1].timing_key == programs[0].timing_key


def test_a_models_record_depends_on_the_lowering_of_its_kernels(monkeypatch):
    hardware = parse_class("cpu-haswell-avx2-1t")
    before = model_toolchain.toolchain(hardware)
    monkeypatch.setitem(kernel_toolchain._LOWERING, "cpu", "next")
    assert model_toolchain.toolchain(hardware) != before
