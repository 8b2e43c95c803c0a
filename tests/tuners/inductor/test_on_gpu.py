import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from farm.hardware.gpus import visible_gpus
from farm.measure.outcomes import WrongResultError
from farm.runtime.folder import PulledFolder, write_folder
from farm.runtime.inductor.adapter.analysing import analyse
from farm.runtime.inductor.adapter.choices import LoweringReport
from farm.runtime.inductor.adapter.compiling import compile_with
from farm.runtime.inductor.gemms import ATEN, Gemm
from farm.runtime.inductor.recipes import Recipe
from farm.tuners.inductor import gemm_bench
from farm.tuners.inductor.precision import use_tf32
from farm.tuners.protocol import Site
from tests.support.inductor import training_models
from tests.support.inductor.campaigns import deploy, user_with_models

pytestmark = pytest.mark.gpu

TILE = {"BLOCK_M": 64, "BLOCK_N": 32, "BLOCK_K": 64, "GROUP_M": 4, "num_stages": 3, "num_warps": 4}
TRITON, TMA = TILE | {"template": "triton"}, TILE | {"template": "persistent_tma"}
RAGGED = Gemm("mm", "float16", 2, 1, 250, 136, 200, [[200, 1], [1, 200]])
BIASED = Gemm("addmm", "bfloat16", 2, 1, 256, 128, 256, [[0, 1], [256, 1], [1, 256]], alpha=0.5)


NARROW = {"dtypes": ["float8_e4m3fn"] * 2 + ["float32"] * 2, "sizes": [[256, 1], [1, 128]], "output": "bfloat16"}
SCALED, FAST = (
    Gemm("scaled_mm", "float8_e4m3fn", 1, 1, 256, 128, 4096, [[4096, 1], [1, 4096], [1, 1], [128, 1]], scaling=scaling)
    for scaling in (NARROW | {"fast_accum": False}, NARROW | {"fast_accum": True})
)


@pytest.fixture
def site(tmp_path):
    yield Site(visible_gpus()[0].hardware, tmp_path, tmp_path)
    use_tf32(False)


@pytest.mark.parametrize(
    ("gemm", "choice"),
    [
        (BIASED, ATEN),
        (RAGGED, TRITON),
        (BIASED, TMA),
        *((gemm, choice) for gemm in (SCALED, FAST) for choice in (ATEN, TRITON, TMA)),
        (Gemm("bmm", "float32", 4, 3, 128, 64, 64, [[8192, 64, 1], [4096, 1, 64]], tf32=True), TRITON),
        (Gemm("mm", "float16", 2, 1, 16, 32, 8192, [[8192, 1], [1, 8192]]), {"template": "decompose_k", "k_split": 16}),
    ],
    ids=lambda value: value["template"] if isinstance(value, dict) else value.op,
)
def test_each_template_is_right(gemm, choice, site):
    if (choice == TMA or gemm.scaling) and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this GPU has no TMA or no float8")
    kernel = gemm_bench.GemmBench(gemm, site).load(choice, gemm_bench.build(gemm, choice, site))
    kernel.check()
    assert kernel.time() > 0


def test_a_kernel_that_drops_terms_is_wrong(site):
    source = gemm_bench.build(RAGGED, TRITON, site)
    assert "(K - k_idx * BLOCK_K)" in source
    with pytest.raises(WrongResultError):
        gemm_bench.GemmBench(RAGGED, site).load(TRITON, source.replace("(K - k_idx", "(K - 8 - k_idx")).check()


@pytest.mark.parametrize("batch", [(), (3,)], ids=["mm", "bmm"])
def test_narrow_epilogue_loads_are_right_on_ragged_tiles(batch):
    def model(x, weight, by_row, by_column, whole):
        return (x @ weight - by_row) * by_column.sqrt() + whole

    sizes = [(*batch, 250, 72), (*batch, 72, 136), (250, 1), (136,), (*batch, 250, 136)]
    inputs, found = [torch.rand(size, dtype=torch.half, device="cuda") for size in sizes], LoweringReport()
    torch.compiler.reset()
    torch.compile(model, backend=lambda graph, example: analyse(Recipe(), graph, example, found))(*inputs)
    recipe = Recipe({"narrow_epilogue_loads": True}, {gemm.key: TRITON for gemm in found.gemms})
    compiled = torch.compile(model, backend=lambda graph, example: compile_with(recipe, "gpu", graph, example)[0])
    output, (code,) = run_and_get_code(compiled, *inputs)
    assert "[BLOCK_M, 1]" in code and "[1, BLOCK_N]" in code
    torch.testing.assert_close(output.float(), model(*(each.float() for each in inputs)), rtol=3e-3, atol=1e-3)


@pytest.mark.parametrize("length", [700, 2048])
def test_rows_held_in_registers_are_right(length):
    def model(x, scale):
        padded = torch.nn.functional.pad(x, (0, 0, 0, 4))
        return torch.nn.functional.layer_norm(padded, [length], scale), x.softmax(-1)

    inputs = [torch.randn(size, device="cuda") - 3 for size in ((600, length), (length,))]
    recipe = Recipe({"row_elements_per_thread": 16})
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, example: compile_with(recipe, "gpu", graph, example)[0])
    outputs, (code,) = run_and_get_code(compiled, *inputs)
    assert "triton_heuristics.fixed_config" in code
    torch.testing.assert_close(outputs, model(*inputs), rtol=1e-4, atol=1e-5)


def test_a_campaign_is_served_with_no_benchmark(tmp_path, tracking_uri):
    user = user_with_models(tmp_path, tracking_uri)
    entry = {"inductor": "tiny_models.py:mixer", "gemm_trials": 3, "fusion_trials": 4, "launch_trials": 4}
    outcomes = user.json("tune", user.campaign(entry, hardware="cuda"))["outcomes"]
    assert set(outcomes) == {"ok"}, {trial.get("error") for trial in user.records("trial")}
    names = sorted(row["workload"] for row in user.json("show"))
    assert names == ["mixer", "mixer/addmm", "mixer/bmm", "mixer/launches", "mixer/mm"]
    user("pull-database", "--out", "winners")

    (section,) = PulledFolder(tmp_path / "winners").sections()
    gemms = [replace(each, candidate=TRITON) for each in section.winners if "gemm" in each.workload["definition"]]
    write_folder(tmp_path / "gemms", [replace(section, winners=gemms)])
    step = {"model": "mixer", "device": "cuda", "mode": "max-autotune-no-cudagraphs"}
    tuned = step | {"folder": "winners"}
    runs = deploy(user, tuned=tuned, graphed=tuned | {"mode": "max-autotune"}, gemms=step | {"folder": "gemms"})
    for name, run in runs.items():
        assert "error" not in run, run
        assert run["benchmarks"] == 0 and run["difference"] < 5e-3, (name, run["misses"])
    assert runs["tuned"]["misses"] == runs["graphed"]["misses"] == []
    assert (runs["tuned"]["has_cuda_graph"], runs["graphed"]["has_cuda_graph"]) == (False, True)
    assert runs["gemms"]["code"].count("BLOCK_N : tl.constexpr = 32") == 3
    assert "extern_kernels." not in runs["gemms"]["code"]


SERVED_STEP = """
import json, sys, torch, farm, training_models
from torch._dynamo.utils import counters
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import run_and_get_code
farm.apply("winners", on_miss="error")
shape, timed, bench = json.loads(sys.argv[1]), [], CachingAutotuner.bench
CachingAutotuner.bench = lambda self, *a, **k: timed.append(self) or bench(self, *a, **k)
module, (x,) = training_models.documents(**shape)
compiled, is_training = torch.compile(module.cuda(), mode="max-autotune-no-cudagraphs"), shape["queries"] > 1
def step():
    with torch.set_grad_enabled(is_training):
        output = compiled(x.cuda())
        return output.sum().backward() if is_training else None
code = "".join(run_and_get_code(step)[1])
print(json.dumps([len(timed) + counters["inductor"]["select_algorithm_autotune"], "farm_kernel" in code]))
"""


@pytest.mark.parametrize(
    ("queries", "kernels"), [(256, {"flex_attention", "flex_attention_backward"}), (1, {"flex_decoding"})]
)
def test_attention_and_launches_are_tuned_and_the_served_first_step_times_nothing(
    tmp_path, tracking_uri, queries, kernels
):
    user, shape = user_with_models(tmp_path, tracking_uri), {"queries": queries, "device": "cuda", "dtype": "bfloat16"}
    shutil.copy(training_models.__file__, user.folder)
    entry = {"inductor": "training_models.py:documents", "shapes": shape, "training": queries > 1}
    trials = {"gemm_trials": 2, "attention_trials": 8, "fusion_trials": 3, "launch_trials": 12}
    outcomes = user.json("tune", user.campaign(entry | trials, hardware="cuda"))["outcomes"]
    assert set(outcomes) <= {"ok", "out_of_resources"}, {trial.get("error") for trial in user.records("trial")}
    assert kernels <= {row["workload"].partition("/")[2] for row in user.json("show")}
    pinned = [trial for trial in user.records("trial") if trial["name"] == "documents/launches"]
    assert pinned and all(trial["breakdown"].keys() == trial["candidate"]["launches"].keys() for trial in pinned)
    user("pull-database", "--out", "winners")
    command = [sys.executable, "-W", "error:farm:UserWarning", "-c", SERVED_STEP, json.dumps(shape)]
    done = subprocess.run(command, cwd=user.folder, env=user.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [0, True]
