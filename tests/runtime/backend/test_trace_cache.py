"""Tests that a restart takes a graph's trace from disk, and only where that is the trace that it would make."""

import subprocess
import sys

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from farm.compiler.graph import trace
from farm.runtime.backend import graph_compiler
from tests.support.models import DEVICES, assert_same, dense, in_tvm, transformer

pytestmark = pytest.mark.usefixtures("inference")


class Restarts:
    """Compiles as a new process would, but builds no kernel. It counts the traces, and keeps the programs' keys."""

    def __init__(self, monkeypatch):
        self.traces, self.programs = 0, []
        make = trace._LaterCompiler

        def counted(*args):
            self.traces += 1
            return make(*args)

        def in_pytorch(_, traced, program, *args, **kwargs):
            self.programs.append(program.key)
            return graph_compiler.Executor(program, {}, 1, cuda_graphs=False)

        monkeypatch.setattr(trace, "_LaterCompiler", counted)
        monkeypatch.setattr(graph_compiler.GraphCompiler, "_executor", in_pytorch)

    def __call__(self, function, *inputs, dynamic=False, **tolerance):
        torch._dynamo.reset()
        assert_same(compiled := in_tvm(function, dynamic), function, *inputs, **tolerance)
        return compiled


@pytest.fixture
def restart(monkeypatch):
    return Restarts(monkeypatch)


def assorted(x, index):
    scaled = torch.where(x > 0, x, torch.tensor(-torch.inf, device=x.device)) * torch.tensor([2.0], device=x.device)
    first, second = scaled[1:, ..., None].split(2, 1)
    return first.half(), second.max(0).indices, x[index].t(), x.shape[0] // 2 + 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_a_restart_lowers_the_same_program_without_tracing(restart, device, dynamic):
    for _ in range(2):
        restart(assorted, torch.randn(5, 4, device=device), torch.tensor([4, 0, 2], device=device), dynamic=dynamic)
    assert restart.traces == 1 and restart.programs[0] == restart.programs[1]


def test_a_trace_holds_no_weights(restart):
    for _ in range(2):
        model, inputs = transformer()
        restart(model, *inputs)
    assert restart.traces == 1 and restart.programs[0] == restart.programs[1]


def test_another_number_layout_or_setting_is_traced_again(restart):
    x = torch.randn(1, 1, 4, 4)

    def attend(scale):
        return lambda x: functional.scaled_dot_product_attention(x, x, x, scale=scale)

    for scale, given in [(1.0, x), (2.0, x), (1.0, x.mT), (1.0, x.double())]:
        restart(attend(scale), given)
    with sdpa_kernel(SDPBackend.MATH):
        restart(attend(1.0), x)
    for _ in range(2):
        with torch.autocast("cpu"):
            restart(attend(1.0), x, tolerance=0.03)
    assert restart.traces == 6


def test_a_guard_that_tracing_added_is_added_again(restart, monkeypatch):
    def by_size(x):
        return x + 1 if x.shape[0] % 3 else x - 1

    monkeypatch.setattr(trace, "decompositions", lambda: {torch.ops.aten.sin.default: by_size})
    torch.compile(torch.sin, backend="farm", dynamic=True)(torch.zeros(4))
    torch._dynamo.reset()
    compiled = torch.compile(torch.sin, backend="farm", dynamic=True)
    assert [compiled(torch.zeros(size))[0] for size in (5, 7)] == [1, 1] and restart.traces == 1
    assert compiled(torch.zeros(6))[0] == -1 and restart.traces == 2


def test_outputs_tell_a_later_graph_that_they_are_dynamic(restart):
    first, second = (restart(torch.cos, torch.randn(4, 1), dynamic=True)(torch.randn(5, 1)) for _ in range(2))
    assert restart.traces == 1 and vars(first) == vars(second) != {}


@torch.library.custom_op("farm_tests::tripled", mutates_args=())
def tripled(x: torch.Tensor) -> torch.Tensor:
    return x * 3


tripled.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    "function",
    [lambda x: x.abs_() + 1, lambda x: (x + 1, x.view(torch.int32)), lambda x: tripled(x) + 1],
    ids=["changes its argument", "returns a view of it", "has a user's operator"],
)
def test_what_needs_more_than_its_graph_is_traced_each_time(restart, function):
    for _ in range(2):
        restart(function, torch.randn(4))
    assert restart.traces == 2


def test_gradients_flow_after_a_run_without_them(restart):
    model, (x,) = dense()
    restart(model, x)
    with torch.enable_grad():
        restart(model, x)(x).sum().backward()
    assert model[0].weight.grad.any()


PROGRAM = """
import sys, torch
from torch._functorch import aot_autograd

aot_autograd.create_aot_state = None
with torch.no_grad():
    assert torch.compile(torch.neg, backend="farm", options={"keep_pytorch": False})(torch.ones(3)).sum() == -3
assert "ml_dtypes" not in sys.modules
import tvm
assert tvm.ir.Op.get("tirx.cuda.any_sync").get_attr("TScriptPrinterName") == "cuda.any_sync"
assert tvm.runtime.from_dlpack(torch.ones(1).bfloat16()).numpy().astype("float32") == 1
"""


@pytest.mark.slow
def test_a_new_process_finds_the_trace_and_imports_ml_dtypes_only_when_it_is_used():
    in_tvm(torch.neg)(torch.ones(3))
    program = f"import torch; torch.set_num_threads({torch.get_num_threads()})" + PROGRAM
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0 and "FallbackWarning" not in done.stderr, done.stderr
