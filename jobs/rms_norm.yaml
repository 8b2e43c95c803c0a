name: rms_norm
hardware: cuda
workloads:
  - triton: rms_norm.py:run_rms_norm
    reference: rms_norm.py:expected_rms_norm
    shapes:
      - {tokens: 32, hidden: 4096}
      - {tokens: 8192, hidden: 4096}
      - {tokens: 8192, hidden: 896}
    buckets: {tokens: [32, 8192]}
    space: {ROWS: [1, 2, 4, 8], num_warps: [1, 2, 4, 8, 16]}
