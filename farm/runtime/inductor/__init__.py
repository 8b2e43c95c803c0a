"""Pulled GEMM choices and fusion settings for torch.compile."""
