"""Starts the workers on a Ray cluster, and carries calls to them. No other package imports Ray."""
