# More shapes of one kernel, so that `farm learn` can beat its best fixed config.
hardware: interpreter
workloads:
  - triton: triton_kernels.py:run_scale
    reference: triton_kernels.py:expected_scale
    shapes: [{n: 100}, {n: 200}, {n: 300}, {n: 700}, {n: 1500}, {n: 130000}, {n: 180000}, {n: 220000}, {n: 260000}]
