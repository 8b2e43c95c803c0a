"""Writes the loops of CPU kernels directly, for any number of rows and any length.

A schedule needs extents that it can split exactly, so it would be built again for each size. A template takes its
sizes as arguments, runs whole register tiles in a loop, and has code of its own for what remains.
"""
