"""Runs the winners of mixed.yaml: farm run --database DIR --on-miss error -- python jobs/serve_mixed.py DIR"""

import sys

import torch
from kernels import matmul, matmul_kernel, operands

import farm

for device, dtype, rows in (("cpu", torch.float32, 128), ("cuda", torch.float16, 2048)):
    x, weight = torch.randn(rows, 768, device=device, dtype=dtype), torch.randn(3072, 768, device=device, dtype=dtype)
    dense = farm.load(sys.argv[1], "dense", device=device, m=rows, n=3072, k=768)
    torch.testing.assert_close(dense(x, weight), x @ weight.T, rtol=2e-3, atol=2e-2)
    print(f"dense on {device} matches PyTorch")

a, b = operands("cuda", 512, 4096, 4096)
torch.testing.assert_close(matmul(a, b), a @ b, rtol=2e-3, atol=5e-2)
assert not hasattr(matmul_kernel, "configs_timings"), "Triton benchmarked its configs"
print(f"the Triton matmul matches PyTorch, with no autotuning: {matmul_kernel.best_config}")
