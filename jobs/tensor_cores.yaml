# Half-precision operators on tensor cores. Needs a GPU.
name: tensor-cores
hardware: cuda
budget: {trials: 64}
workloads:
  - op: dense
    dtype: float16
    shapes: [{m: 2048, n: 3072, k: 768}]
  - op: conv2d
    dtype: float16
    shapes:
      - {batch: 32, in_channels: 128, out_channels: 128, height: 28, width: 28, kernel_size: 3, padding: 1}
