"""Tests that a CUDA error in one candidate harms no other."""

import pytest

KERNELS = """
import torch, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 128, 256)], key=["n"])
@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if BLOCK == 128:
        out += 1 << 40
    tl.store(out + offsets, 2 * tl.load(x + offsets))

def run(device):
    x = torch.randn(4096, device=device)
    out = torch.empty_like(x)
    double[lambda meta: (4096 // meta["BLOCK"],)](x, out, 4096)
    return out
"""


@pytest.mark.gpu
def test_an_illegal_memory_access_between_two_good_configs_costs_only_itself(farm):
    (farm.folder / "kernels.py").write_text(KERNELS)
    farm("tune", farm.campaign({"triton": "kernels.py:run", "hardware": "cuda"}))
    trials = {each["candidate"]["BLOCK"]: each for each in farm.records("trial")}
    assert {block: each["outcome"] for block, each in trials.items()} == {64: "ok", 128: "run_error", 256: "ok"}
    assert "illegal memory access" in trials[128]["error"]
    assert farm.json("show")[0]["candidate"]["BLOCK"] in (64, 256)
