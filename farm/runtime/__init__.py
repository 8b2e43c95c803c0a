"""Reads a pulled folder and serves its winners. It needs only the user's own torch, Triton or TVM."""
