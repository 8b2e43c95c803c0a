"""Compiles PyTorch graphs and TVM functions to machine code. It knows no tuning and no pulled folder."""
