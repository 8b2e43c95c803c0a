# Two CPU operators and, where there is a GPU, a Triton kernel. A few minutes on a laptop.
name: quickstart
budget: {trials: 32}
workloads:
  - op: dense
    hardware: cpu
    dtype: float32
    shapes: [{m: 128, n: 3072, k: 768}]
  - op: layer_norm
    hardware: cpu
    budget: {trials: 16}
    shapes: [{m: 128, n: 768}]
  - triton: kernels.py:run_matmul
    reference: kernels.py:expected_matmul
    shapes: [{m: 512, n: 4096, k: 4096}]
