name: rms_norm
hardware: cuda
workloads:
  - triton: norms.py:run_rms_norm
    reference: norms.py:expected_rms_norm
    shapes:
      - {rows: 32, columns: 4096}
      - {rows: 8192, columns: 4096}
      - {rows: 8192, columns: 896}
    buckets: {rows: [32, 8192]}
    space:
      BLOCK_ROWS: [1, 2, 4, 8]
      num_warps: [1, 2, 4, 8, 16]
      constraints: BLOCK_ROWS * BLOCK_COLUMNS <= 1024 * num_warps
