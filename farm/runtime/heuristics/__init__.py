"""Evaluates the learned heuristics of a pulled folder.

A heuristic is a decision tree that picks a config for a shape that has no winner; `farm.learning` trains it. Servers
import this package, so it imports only the standard library and farm's own light modules.
"""
