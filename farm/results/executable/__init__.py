"""`farm build`: a model as a Relax VM executable that needs TVM alone."""
