"""Tunes Triton kernels: launched by a function, captured from a program, or configured on the host."""
