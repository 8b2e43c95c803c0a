# Data for `farm learn`: two Triton kernels on shapes drawn from ranges. Needs a GPU.
name: heuristics
workloads:
  # A small space is measured whole on every shape.
  - triton: norms.py:run_rms_norm
    reference: norms.py:expected_rms_norm
    sample:
      count: 24
      ranges:
        rows: {from: 256, to: 131072, multiple_of: 16}
        columns: {from: 64, to: 16384, multiple_of: 64}
      constraints: rows * columns <= 33554432
    space:
      BLOCK_ROWS: [1, 2, 4, 16]
      BLOCK_COLUMNS: [64, 256, 1024, 4096]
      num_warps: [1, 4, 8]
      constraints: 128 * num_warps <= BLOCK_ROWS * BLOCK_COLUMNS <= 1024 * num_warps
  # A large one is searched on each shape, and then the best 24 configs are measured on all.
  - triton: kernels.py:run_matmul
    reference: kernels.py:expected_matmul
    sample:
      count: 32
      ranges:
        m: {from: 16, to: 8192, multiple_of: 16}
        n: {from: 512, to: 16384, multiple_of: 128}
        k: {from: 512, to: 8192, multiple_of: 128}
    space: auto
    budget: {trials: 48}
    common: 24
