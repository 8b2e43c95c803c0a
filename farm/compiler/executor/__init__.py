"""Builds a lowered graph's kernels, and runs them on torch tensors."""
