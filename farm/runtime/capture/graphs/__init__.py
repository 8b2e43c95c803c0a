"""Records the graphs of torch.compile as JSON, from which a worker rebuilds them with none of the program's code."""
