"""Defines hardware classes, and finds out which ones a machine has."""
