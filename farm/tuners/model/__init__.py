"""Whole PyTorch models: lowered to fused TVM kernels, tuned, and built for the Relax VM."""
