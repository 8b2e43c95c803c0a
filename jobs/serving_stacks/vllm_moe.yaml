# Tunes vLLM's MoE layer for one model. Run it where vLLM is installed, and then `farm pull-database --format vllm`.
name: vllm_moe
hardware: cuda
budget: {trials: 32}
timeouts: {build: 300, run: 120}  # each new process imports vLLM
workloads:
  - name: vllm_moe
    triton: vllm_kernels.py:run_moe
    reference: layers.py:expected_moe
    # tolerance: 0.3  # add this for an fp8 model, where a large activation may round to either neighbour
    export: vllm
    sample:
      count: 100  # more than there are, so all of them
      ranges:
        model: Qwen/Qwen3.5-35B-A3B  # or the absolute path of a config.json
        tensor_parallel: 4
        routing: skewed  # or even, or the absolute path of a recording
        tokens: [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096]
    space:
      BLOCK_SIZE_M: [16, 32, 64, 128]
      BLOCK_SIZE_N: [32, 64, 128, 256]
      BLOCK_SIZE_K: [64, 128, 256]
      GROUP_SIZE_M: [1, 16]
      num_warps: [4, 8]
      num_stages: [2, 3, 4, 5]
      constraints:
        - tokens // 128 <= BLOCK_SIZE_M <= max(16, tokens // 2)
        - BLOCK_SIZE_N >= 64 or tokens <= 8
        - BLOCK_SIZE_N * BLOCK_SIZE_K <= 16384 or BLOCK_SIZE_M == 128
        - BLOCK_SIZE_M > 16 or BLOCK_SIZE_N <= 128 and (num_stages > 2 or BLOCK_SIZE_K == 128)
        - BLOCK_SIZE_M == 16 or BLOCK_SIZE_N >= 128 and BLOCK_SIZE_K <= 128 and 3 <= num_stages <= 4
        - (num_warps == 8) == (BLOCK_SIZE_M * BLOCK_SIZE_N >= 16384)
        - (BLOCK_SIZE_M + BLOCK_SIZE_N) * BLOCK_SIZE_K * num_stages <= 228 * 1024
        - GROUP_SIZE_M == 1 or BLOCK_SIZE_M >= 64
