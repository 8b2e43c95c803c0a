"""Tuning torch.compile: GEMM choices one by one, then fusion by the latency of the whole model."""
