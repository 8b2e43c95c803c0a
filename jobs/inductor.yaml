# torch.compile's GEMM choices and fusion settings, for the GPUs and the CPUs that the cluster has.
name: inductor
workloads:
  - inductor: torch_models.py:transformer_block
    hardware: cuda
  - inductor: torch_models.py:conv_net
    hardware: cuda
  - inductor: torch_models.py:transformer_block
    hardware: cpu
    shapes: [{batch: 1, length: 128, width: 512, dtype: float32}]
    fusion_trials: 8
