# Every built-in operator, at shapes from BERT, ResNet and MobileNet, on each class of the cluster.
name: operators
budget: {trials: 64}
workloads:
  - op: dense
    bias: true
    activation: gelu
    shapes: [{m: 128, n: 3072, k: 768}]
  - op: dense
    name: dense_int8
    dtype: int8
    shapes: [{m: 128, n: 768, k: 768}]
  - op: batch_matmul
    shapes: [{batch: 12, m: 128, n: 128, k: 64}]
  - op: conv2d
    bias: true
    activation: relu
    shapes:
      - {batch: 1, in_channels: 128, out_channels: 128, height: 28, width: 28, kernel_size: 3, padding: 1}
  - op: depthwise_conv2d
    bias: true
    activation: relu6
    shapes: [{batch: 1, channels: 144, height: 56, width: 56, kernel_size: 3, padding: 1}]
  - op: softmax
    shapes: [{m: 1536, n: 128}]
  - op: layer_norm
    shapes: [{m: 128, n: 768}]
