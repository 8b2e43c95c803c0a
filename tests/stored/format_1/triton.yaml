hardware: interpreter
workloads:
  # Nine shapes, since `farm learn` needs eight.
  - triton: triton_kernels.py:run_scale
    reference: triton_kernels.py:expected_scale
    shapes: [{n: 500}, {n: 1000}, {n: 2000}, {n: 8000}, {n: 12000}, {n: 16000}, {n: 150000}, {n: 200000}, {n: 250000}]
  - {triton: triton_kernels.py:run_add, shapes: [{n: 300}, {n: 512}], buckets: {N: [256, 512]}}
  - {triton: triton_kernels.py:run_negate, shapes: {n: 100}, jit: true, space: {num_warps: [2, 4], num_stages: [3]}}
  - {triton: triton_kernels.py:run_hosted, shapes: {n: 100}, space: {BLOCK: [32, 128]}}
