# One layer's matmul over the batch sizes that it meets. With BLOCK_K tied, a row sums in the same order in any batch.
name: matmul
hardware: cuda
budget: {trials: 96}
workloads:
  - triton: kernels.py:run_matmul
    reference: kernels.py:expected_matmul
    shapes:
      - {m: 16, n: 4096, k: 4096}
      - {m: 128, n: 4096, k: 4096}
      - {m: 1024, n: 4096, k: 4096}
      - {m: 4096, n: 4096, k: 4096}
    buckets: {m: [16, 128, 1024, 4096]}
    tie: BLOCK_K
    space:
      BLOCK_M: [16, 32, 64, 128, 256]
      BLOCK_N: [32, 64, 128, 256]
      BLOCK_K: [32, 64, 128]
      GROUP_M: [1, 8, 16]
      num_warps: [4, 8]
      num_stages: [3, 4, 5, 6]
      constraints:
        - BLOCK_M <= max(M, 64)
        - BLOCK_M * BLOCK_N <= 4096 * num_warps # the accumulator fits in registers
