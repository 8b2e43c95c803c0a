# With VNNI these two compute on unsigned bytes, and so have other keys.
workloads:
  - {op: dense, shapes: {m: 16, n: 32, k: 64}, dtype: int8}
  - op: conv2d
    shapes: {batch: 1, in_channels: 16, out_channels: 16, height: 8, width: 8, kernel_size: 3, padding: 1}
    dtype: int8
