"""Tunes TVM functions: built-in operators, a user's TIR, and the kernels of whole models."""
