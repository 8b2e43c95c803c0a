# One campaign for a cluster of mixed machines: each entry goes to the workers of its own class.
name: mixed
budget: {trials: 64}
workloads:
  - op: dense
    hardware: avx512
    dtype: float32
    shapes: [{m: 128, n: 3072, k: 768}]
  - op: dense
    hardware: cuda
    dtype: float16
    budget: {trials: 32}
    shapes: [{m: 2048, n: 3072, k: 768}]
  - triton: kernels.py:run_matmul
    hardware: cuda
    reference: kernels.py:expected_matmul
    space: auto
    shapes: [{m: 512, n: 4096, k: 4096}]
