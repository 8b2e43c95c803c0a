# A model needs a GPU to be traced for one. These descriptions of the kernels in models.yaml need none.
workloads:
  - fused_kernels: fused_kernels.json
