"""Evaluates the learned heuristics of a pulled folder, with the standard library alone."""
