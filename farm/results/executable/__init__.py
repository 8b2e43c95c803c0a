"""Builds a model into a Relax VM executable that needs TVM alone, for `farm build`."""
