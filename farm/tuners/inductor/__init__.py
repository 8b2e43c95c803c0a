"""Tunes torch.compile's Inductor: each GEMM's choice first, and then fusion by the latency of the whole model."""
