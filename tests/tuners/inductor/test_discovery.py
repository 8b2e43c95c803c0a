"""Lowering and scheduling on the CPU, which compiles no C++."""

import pytest
import torch

from farm.errors import InputError
from farm.hardware.cpu import cpu_class
from farm.measure.outcomes import WrongResultError
from farm.runtime.inductor.adapter.analysing import analyse
from farm.runtime.inductor.adapter.choices import LoweringReport
from farm.runtime.inductor.gemms import ATEN, Gemm
from farm.runtime.inductor.recipes import Recipe
from farm.tuners.inductor import discovery, gemm_bench
from farm.tuners.inductor.discovery import model_tasks
from farm.tuners.inductor.moves import ranked_moves
from farm.tuners.inductor.tasks import gemm_of
from farm.tuners.protocol import Request, Site

MODELS = """
import torch
from torch import nn

class Branching(nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        return self[1](self[1](x)) if x.abs().max() > 0 else x

def short():
    return nn.Sequential(nn.Linear(16, 64), nn.ReLU()), (torch.randn(8, 16),)

def branching():
    return Branching(nn.Linear(16, 64), nn.Linear(64, 64, bias=False)), (torch.randn(8, 16),)

def by_keyword():
    module, (x,) = short()
    return module, {"input": x}

class Filling(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.register_buffer("table", torch.zeros(16))
        self.register_buffer("edges", torch.eye(8).to_sparse())
        self.register_buffer("scale", torch.quantize_per_tensor(torch.ones(16), 0.5, 0, torch.qint8))
        self.is_filled = False

    def forward(self, x):
        if not self.is_filled:
            self.table.copy_(torch.arange(16))
            self.is_filled = True
        return super().forward(x) + self.table

def filling():
    return Filling(), (torch.randn(8, 16),)

class Scaled(nn.Linear):
    def forward(self, x, scale):
        left, right = x.to(torch.float8_e4m3fn), self.weight.to(torch.float8_e4m3fn)
        return torch._scaled_mm(left, right.T, scale, scale * 2, self.bias, out_dtype=torch.bfloat16)

def scaled():
    return Scaled(64, 32).bfloat16(), (torch.randn(16, 64), torch.tensor(0.5))

def misfed():
    return nn.Linear(4, 4), (torch.randn(5),)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    (root / "layered.py").write_text(MODELS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(root / "cache"))
        yield Site(cpu_class(1), root, root)


def discover(name, site):
    spec = {"inductor": f"layered.py:{name}", "space": None, "gemm_trials": None, "fusion_trials": None}
    return model_tasks(Request(name, {}, spec), site)


def test_models_share_gemms_and_the_longest_comes_first(site):
    repeated, shared, model = discover("branching", site)
    assert [(task.workload["name"], task.weight) for task in (repeated, shared)] == [
        ("branching/mm", 2),
        ("branching/addmm", 1),
    ]
    assert repeated.default_trials > shared.default_trials
    assert len(model.workload["definition"]["graphs"]) == 2
    assert set(model.after) == {repeated.workload["key"], shared.workload["key"]}
    assert discover("short", site)[0].workload["key"] == shared.workload["key"]


def test_inputs_by_keyword_give_the_same_graph(site):
    assert discover("by_keyword", site)[-1].workload["key"] == discover("short", site)[-1].workload["key"]


def test_the_graphs_of_a_first_call_and_of_later_ones_are_both_found(site):
    gemm, model = discover("filling", site)
    assert len(set(model.workload["definition"]["graphs"])) == 2 and gemm.weight == 1


def test_a_setting_that_this_pytorch_lacks_is_not_tried(site, monkeypatch):
    def tried():
        return {name for move in ranked_moves(discover("short", site)[-1].spaces[0]) for name in move["settings"]}

    assert "aggressive_fusion" in (usual := tried())
    monkeypatch.setattr(discovery, "lacking_options", lambda: ["aggressive_fusion"])
    assert tried() == usual - {"aggressive_fusion"}


def test_a_model_that_cannot_run_is_bad_input(site):
    with pytest.raises(InputError, match="fails on its example inputs"):
        discover("misfed", site)


def kernels(function, **settings):
    found = LoweringReport()
    torch.compiler.reset()
    compiled = torch.compile(function, backend=lambda graph, inputs: analyse(Recipe(settings), graph, inputs, found))
    compiled(torch.randn(64, 64), torch.randn(64, 64))
    return found.kernels


def test_a_kind_of_fusion_can_be_forbidden(site):
    def siblings(x, y):
        return x + y, x * y

    assert len(kernels(siblings, fuse_pointwise=False)) == 1
    assert len(kernels(siblings, fuse_horizontal=False)) == 2


def test_the_order_decides_between_fusions_that_exclude_each_other(site):
    def three(x, y):
        return x + y, x.half(), x * y

    by_order = {
        order: sorted(kernels(three, max_fusion_size=2, fusion_order=order)) for order in ("roofline", "nearest")
    }
    assert [len(each) for each in by_order.values()] == [2, 2]
    assert sum(size for _, size in by_order["roofline"]) < sum(size for _, size in by_order["nearest"])


def test_a_gemm_with_the_wrong_scale_is_wrong(site):
    gemm = Gemm("addmm", "float32", 4, 1, 32, 48, 64, [[0, 1], [64, 1], [1, 64]], alpha=0.5)
    source, bench = gemm_bench.build(gemm, ATEN, site), gemm_bench.GemmBench(gemm, site)
    bench.load(ATEN, source).check()
    with pytest.raises(WrongResultError):
        bench.load(ATEN, source.replace("alpha=0.5", "alpha=0.501")).check()


def test_a_scaled_product_is_a_task_whose_check_notices_a_wrong_scale(site):
    task, model = discover("scaled", site)
    assert task.workload["name"] == "scaled/scaled_mm" and model.workload["definition"]["other_templates"] == []
    gemm = gemm_of(task.workload)
    source, bench = gemm_bench.build(gemm, ATEN, site), gemm_bench.GemmBench(gemm, site)
    kernel = bench.load(ATEN, source)
    kernel.check()
    bench.operands[2].mul_(1.2)
    with pytest.raises(WrongResultError):
        kernel.check()
