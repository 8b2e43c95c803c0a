"""Serves pulled GEMM choices and fusion settings to torch.compile."""
