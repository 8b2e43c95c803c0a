name: "captured"
hardware: [interpreter]
workloads:
  - triton: "triton_kernels.py:add"
    name: "add"
    weight: 1
    launches:
      - {"shape": {"dtype": "float32", "N": 100}, "count": 1, "file": "captured.capture/launches/e57451721368cd93.json"}
