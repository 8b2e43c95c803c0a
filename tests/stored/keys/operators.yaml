x-product: &product {m: 16, n: 32, k: 64}
x-image: &image {batch: 1, in_channels: 16, out_channels: 16, height: 8, width: 8, kernel_size: 3, padding: 1}
x-rows: &rows {m: 8, n: 64}
workloads:
  - {op: dense, shapes: *product}
  - {op: dense, name: dense_float16, shapes: *product, dtype: float16, bias: true}
  - {op: dense, name: dense_int8, shapes: *product, dtype: int8, bias: true, activation: relu}
  - {op: dense, name: dense_uint8, shapes: *product, dtype: uint8}
  - {op: dense, name: dense_relu, shapes: *product, bias: true, activation: relu}
  - {op: dense, name: dense_relu6, shapes: *product, activation: relu6}
  - {op: dense, name: dense_gelu, shapes: *product, activation: gelu}
  - {op: dense, name: dense_silu, shapes: *product, activation: silu}
  - {op: dense, name: dense_sigmoid, shapes: *product, activation: sigmoid}
  - {op: dense, name: dense_tanh, shapes: *product, activation: tanh}
  - {op: batch_matmul, shapes: {batch: 2, m: 16, n: 32, k: 64}}
  - {op: conv2d, shapes: *image, bias: true}
  - {op: conv2d, name: conv2d_int8, shapes: *image, dtype: int8}
  - {op: depthwise_conv2d, shapes: {batch: 1, channels: 16, height: 9, width: 9, kernel_size: 3, stride: 2, dilation: 2}}
  - {op: softmax, shapes: *rows}
  - {op: softmax, name: softmax_float16, shapes: *rows, dtype: float16}
  - {op: layer_norm, shapes: *rows}
  - {op: layer_norm, name: layer_norm_float16, shapes: *rows, dtype: float16, bias: false}
  - {tir: functions.py:row_sums, shapes: {rows: 8, width: 64}}
  - tir: functions.py:row_sums
    name: row_sums_with_helpers
    shapes: {rows: 4, width: 64}
    reference: functions.py:expected_row_sums
    inputs: functions.py:ones
