from dataclasses import asdict, replace

import pytest
import torch

from farm.hardware.classes import cuda_class
from farm.hardware.cpu import cpu_class
from farm.runtime.activation import Activation
from farm.runtime.folder import write_folder
from farm.runtime.heuristics.pulled import Heuristic
from farm.runtime.heuristics.subjects import gemm_context, gemm_subject
from farm.runtime.inductor.adapter.compiling import compile_with
from farm.runtime.inductor.gemms import ATEN, Gemm
from farm.runtime.inductor.predictor import predicted_choices
from farm.runtime.inductor.serving import InductorWinners
from farm.runtime.inductor.toolchain import toolchain
from tests.support.heuristics import as_files, heuristic_record, one_leaf

TILE = {
    "template": "triton",
    "BLOCK_M": 64,
    "BLOCK_N": 64,
    "BLOCK_K": 32,
    "GROUP_M": 8,
    "num_stages": 3,
    "num_warps": 4,
}
GEMM = Gemm("mm", "float16", 2, 1, 128, 256, 64, [[64, 1], [256, 1]])


def record(hardware, choices, oversized=()):
    when = {name: value for name, value in gemm_context(asdict(GEMM)).items() if name not in "mnk"}
    model = one_leaf(choices, when, {size: [16, 512, 16] for size in "mnk"})
    return heuristic_record(gemm_subject("mm"), hardware, toolchain(hardware), model, oversized)


def test_choices_fit_the_device_and_the_product():
    uneven, even = ({"template": "decompose_k", "k_split": parts} for parts in (3, 4))
    heuristics = {"mm": Heuristic.of(record(cpu_class(1), [TILE, uneven, even, ATEN], oversized=[TILE]))}
    assert predicted_choices(heuristics, GEMM) == [even, ATEN]
    assert predicted_choices(heuristics, replace(GEMM, strides=[[64, 1], [1, 64]])) == []
    assert predicted_choices(heuristics, replace(GEMM, op="bmm")) == []


@pytest.mark.parametrize(
    ("device", "top_k"), [("cpu", 1), *(pytest.param("cuda", top_k, marks=pytest.mark.gpu) for top_k in (1, 2))]
)
def test_inductor_lowers_an_untuned_product_as_predicted(tmp_path, device, top_k):
    on_gpu = device == "cuda"
    hardware = cuda_class(torch.cuda.get_device_name(), torch.cuda.get_device_capability()) if on_gpu else cpu_class(1)
    folder = write_folder(tmp_path / "pulled", [], files=as_files(record(hardware, [TILE, ATEN])))
    recipe = InductorWinners(Activation(str(folder.path), "stock", top_k=top_k), hardware).for_other_graphs
    inputs = [torch.randn(size, device=device).half() for size in ((128, 64), (64, 256), (256, 1024))]
    graph = torch.fx.symbolic_trace(lambda a, b, c: (torch.mm(torch.mm(a, b), c),))
    with torch._inductor.config.patch(fx_graph_cache=False, shape_padding=False):
        compiled, report = compile_with(recipe, hardware.name, graph, inputs, may_search=True)
    assert (report.predicted, report.missed) == ([str(GEMM)], ["float16 mm(m=128, n=1024, k=256)"])
    torch.testing.assert_close(compiled(*inputs), graph(*inputs), rtol=1e-2, atol=1.0, check_dtype=True)
