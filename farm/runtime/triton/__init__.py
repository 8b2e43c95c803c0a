"""Serves pulled winners to Triton kernels."""
