"""Lowers a PyTorch graph to TVM functions. Tuning, `torch.compile` and `farm build` all take this one path.

The passes run in this order, and `program.lower` runs the second and third:

1. `trace` turns Dynamo's graph into a functional ATen graph. Its dynamic sizes become polynomials (`sizes`, `symbols`).
2. `importer` turns that into a graph of `nodes`. A node is one operation, whose result is a contiguous buffer, and a
   view is a strided window on such a buffer. For each ATen call the importer runs a rule, which is a function that adds
   the equivalent nodes through `builder`. A call that no rule takes stays in PyTorch.
3. `merging` joins dense layers of one input, and `fusion` groups the nodes into kernels (`kernel`). On a CPU,
   `head_layout` may then store a layer's result in another order, and `quantising` joins the kernels that quantise.
4. `primfunc` writes a kernel as a TVM function, from the expressions in `compute` and `pointwise`. `scalars`,
   `operands` and `sums` keep TVM from changing their values. Arranging its loops is left to `farm.compiler.schedules`,
   or `farm.compiler.templates` writes them.

To support another ATen operator, take the first of these that applies:

- If PyTorch can decompose it into supported operators, name it in `decompositions.py`.
- If it is pointwise, add its expression to `pointwise.py`, which gives it a rule too.
- If existing nodes can express it, add a rule. `aten_rules.py` says how.
- Otherwise it needs a rule and a new node, which is a method in `compute.py` and a function in `eager.py`.

Stored winners are found by keys that hash the nodes' kinds, names and arguments, and the TVM blocks' names and
expressions. A change to what an existing model lowers to therefore loses its winners. Comments mark those places, and
tests/stored/test_keys.py pins many of the keys.

Besides `farm.canonical`, this package imports only torch, TVM, NumPy and the standard library.
"""
