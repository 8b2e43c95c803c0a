# `farm capture` wrote the graph, of relu(linear(embedding(tokens))), in format 1. It stands for what users have stored.
workloads:
  - inductor: "captured.capture/graphs/94e3a6fe3c2137b9.json"
    name: "Net"
    ranges: {"t_dim0": {"from": 8, "to": 12}}
    shapes: [{"t_dim0": 12}, {"t_dim0": 8}]
    weight: 3
