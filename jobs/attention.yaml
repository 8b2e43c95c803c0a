name: attention
hardware: cuda
budget: {trials: 64}
workloads:
  - triton: attention.py:run_attention
    reference: attention.py:expected_attention
    shapes:
      - {heads: 32, length: 1024, dim: 64, causal: false}
      - {heads: 32, length: 4096, dim: 128, causal: true}
    buckets: {length: pow2}
    space: auto
