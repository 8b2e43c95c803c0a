"""Timing and output checks, shared by all tuners."""
