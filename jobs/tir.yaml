# A function of your own, checked against PyTorch.
name: tir
budget: {trials: 32}
workloads:
  - tir: tir_functions.py:rms_norm
    reference: tir_functions.py:expected_rms_norm
    shapes: [{rows: 128, width: 2048}]
