"""The one path from a PyTorch graph to kernels, shared by tuning, `torch.compile` and `farm build`.

trace -> importer -> builder -> fusion -> primfunc. It imports only torch, TVM and the standard library.
"""
