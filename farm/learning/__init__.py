"""Learns from recorded trials which config suits a shape that nobody tuned.

`training` runs the steps. `datasets` gathers a kernel's trials, and `slowdowns` turns them into a matrix of shapes by
configs. `distill` fits an `ensemble` to that matrix, on the inputs that `features` derives, and grows a small `tree` on
the ensemble's predictions. `validation` decides whether the tree is good enough to publish. `pulling` and `codegen`
write it out, and `farm.runtime.heuristics` evaluates it.
"""
