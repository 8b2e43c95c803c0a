# Tunes SGLang's MoE layer for one model. Run it beside SGLang, and then `farm pull-database --format sglang`.
name: sglang_moe
hardware: cuda
budget: {trials: 96}
timeouts: {build: 300, run: 120}  # each new process imports SGLang
workloads:
  - name: sglang_moe
    triton: sglang_kernels.py:run_moe
    reference: layers.py:expected_moe
    tolerance: 0.3  # a large activation may round to either neighbour in fp8; delete this line for a 16-bit model
    export: sglang
    sample:
      count: 100  # more than there are, so all of them
      ranges:
        model: Qwen/Qwen3-30B-A3B-FP8  # or the absolute path of a config.json
        tensor_parallel: 1
        routing: skewed  # or even, or the absolute path of a recording
        tokens: [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096]
    space:
      BLOCK_SIZE_M: [16, 32, 64, 128]
      BLOCK_SIZE_N: [64, 128, 256]
      BLOCK_SIZE_K: [128]  # at most a block of scales; add 64 for a 16-bit model
      GROUP_SIZE_M: [1, 16]
      num_warps: [4, 8]
      num_stages: [3, 4, 5]
      USE_TMA: [false, true]
      down_BLOCK_SIZE_N: [64, 128, 256]
      down_num_stages: [2, 3, 4]
      down_USE_TMA: [false, true]
      constraints:
        - tokens // 64 <= BLOCK_SIZE_M <= max(16, tokens)
        - BLOCK_SIZE_M == 16 or min(BLOCK_SIZE_N, down_BLOCK_SIZE_N) >= 128
        - (num_warps == 8) == (BLOCK_SIZE_M * max(BLOCK_SIZE_N, down_BLOCK_SIZE_N) >= 16384)
        - GROUP_SIZE_M == 1 or tokens > 64
